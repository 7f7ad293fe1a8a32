"""Saving, loading and reading one checkpoint."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from hyperpar.checkpoint.contents import Contents
from hyperpar.checkpoint.loading.load import Load, LoadOptions
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.locate import open_source
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving.save import Save, SaveOptions
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.registry import job_platform

State = TypeVar("State")
_log = logging.getLogger("hyperpar")


def save(
    path: str | os.PathLike[str], state: Any, *, overwrite: bool = False, first_replica: Iterable[str] = ()
) -> None:
    """Writes `state` to the directory `path`. Every rank calls it; it returns once the checkpoint is durable.

    Args:
        overwrite: Replace a checkpoint that is already there. It stays whole until the new one is.
        first_replica: Patterns of names that may differ between ranks; the lowest rank's copy is saved.
    """
    Save(Collectives(job_platform()), path, state, SaveOptions(overwrite, NameFilter(first_replica))).run()


def load(
    path: str | os.PathLike[str],
    state: State,
    *,
    strict: bool = True,
    ignore: Iterable[str] = (),
    on_report: Callable[[LoadReport], object] | None = None,
) -> State:
    """Loads into the layout that `state` has, in place where the framework allows. Every rank calls it.

    Args:
        strict: If false, names that only one side has are allowed. Shapes and dtypes must always match.
        ignore: Patterns of names to leave out, in the state and in the checkpoint.
        on_report: Called with an account of what was loaded. Without it, anything surprising is logged.
    """
    ranks = Collectives(job_platform())
    loaded: State
    loaded, report = Load(ranks, lambda: open_source(path), state, LoadOptions(strict, NameFilter(ignore))).run()
    if on_report is not None:
        on_report(report)
    elif ranks.rank == 0 and (report.missing or report.notes):
        _log.warning("loaded %s with differences:\n%s", path, report)
    return loaded


def read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """A lazy mapping from each name to a whole NumPy array or a plain value. Needs no framework and no other rank."""
    return Contents(open_source(path))
