"""The conformance suite: what hyperpar's core relies on in every platform."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hyperpar.errors import PlatformError
from hyperpar.platform import Platform, init
from hyperpar.testing import checkpoints, communication, tensors


def check_platform(platform: str | Platform, directory: str | os.PathLike[str], *, model: Any = None) -> list[str]:
    """Runs every check, and returns the names of the dtypes that the platform supports. Collective.

    Call it on every rank of a job of any size, with one empty `directory` that all of them can reach. With a `model`,
    it also checks that model's parameters and a round trip of them. A failure raises a `PlatformError` that names the
    check, on the ranks that see it; let it end the job, as the others may be waiting for them.
    """
    platform, root = init(platform), Path(directory)
    with _check(platform, "rank and world size"):
        communication.check_membership(platform)
    with _check(platform, "all_gather_bytes"):
        communication.check_byte_gather(platform)
    with _check(platform, "all_gather_object"):
        communication.check_object_gather(platform)
    with _check(platform, "build_groups"):
        communication.check_groups(platform)
    with _check(platform, "tensors"):
        supported_dtypes = tensors.check_tensors(platform)
    if model is not None:
        with _check(platform, "named_parameters"):
            tensors.check_parameters(platform, model)
        with _check(platform, "model round trip"):
            checkpoints.check_model_round_trip(platform, root / "model", model)
    with _check(platform, "save and load"):
        checkpoints.check_resharding(platform, root / "resharded", supported_dtypes)
    with _check(platform, "error propagation"):
        checkpoints.check_error_propagation(platform, root / "errors")
    return supported_dtypes


@contextmanager
def _check(platform: Platform, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        raise PlatformError(f"platform {platform.name!r} fails the check {name!r}: {reason}") from error
