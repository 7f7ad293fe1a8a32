"""TensorStore, which parses Orbax's files for the reader and writes those of an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hyperpar.errors import DamagedError, HyperparError, UnsupportedFormatError


def tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise UnsupportedFormatError("Orbax checkpoints need TensorStore; install hyperpar[orbax]") from None
    return tensorstore


def check_array_name(directory: str, name: str) -> None:
    if name.startswith("/") or ".." in name.split("/"):
        raise DamagedError(f"the array name {name!r} points outside {directory}")


def array_spec(directory: str, name: str) -> dict[str, Any]:
    check_array_name(directory, name)
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{directory}/{name}/"}}


def memory_store() -> Any:
    """An empty key-value store. TensorStore is shown fetched bytes through one, so it never makes a request itself."""
    return tensorstore().KvStore.open({"driver": "memory"}).result()


@contextmanager
def reading(subject: str) -> Iterator[None]:
    """Turns TensorStore's errors into hyperpar's."""
    try:
        yield
    except HyperparError:
        raise
    except (ValueError, OSError) as error:
        raise DamagedError(f"{subject} is missing, truncated or damaged: {reason_of(error):.400}") from None


def reason_of(error: Exception) -> str:
    """TensorStore's message, without the long lists in brackets that follow it."""
    return str(error).partition(" [")[0]
