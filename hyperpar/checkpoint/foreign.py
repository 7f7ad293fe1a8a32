"""Other tools' formats, as plugins declare them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hyperpar.checkpoint.source import Source
from hyperpar.errors import InvalidValueError
from hyperpar.hooks.plugins import cache_until_reset, declared_by_name
from hyperpar.storage import Storage

if TYPE_CHECKING:
    from hyperpar.checkpoint.naming import CosmosNaming
    from hyperpar.checkpoint.run.steps import Steps


@dataclass(frozen=True)
class Export:
    """What a format is to write."""

    source: Source
    path: Path
    """An empty local directory, or a new file. It is moved into place, durably, once `write` has returned."""
    shard_bytes: int


@dataclass(frozen=True)
class Format:
    name: str
    open: Callable[[Storage, str | None], Source | None]
    """Takes a directory and, if the path was a file, its name. Returns None for what is in another format."""
    write: Callable[[Export], None] | None = None
    cannot_store: Callable[[Source], list[str]] = lambda source: []
    """The plain values that an export has to leave out."""
    is_one_file: bool = False
    _keep_run: "Callable[[Storage, CosmosNaming], Steps] | None" = None


@cache_until_reset
def foreign_formats() -> dict[str, Format]:
    return declared_by_name("hyperpar_formats", Format)


def format_named(name: str) -> Format:
    if name not in foreign_formats():
        raise InvalidValueError(
            f"there is no format {name!r}; the formats are: hyperpar, {', '.join(foreign_formats())}"
        )
    return foreign_formats()[name]
