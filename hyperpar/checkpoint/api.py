"""Saving, loading and reading one checkpoint."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from hyperpar.checkpoint.contents import Contents
from hyperpar.checkpoint.loading.load import Load, LoadOptions
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.locate import open_merged, open_source
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving.pending import PendingSave, settled_ranks, start_in_background
from hyperpar.checkpoint.saving.save import Save, SaveOptions
from hyperpar.errors import bullet_list
from hyperpar.platform.collectives import Collectives
from hyperpar.rules import RulesLike, as_rules

State = TypeVar("State")
_PATIENCE_SECONDS = 30
_log = logging.getLogger("hyperpar")


def save(
    path: str | os.PathLike[str],
    state: Any,
    *,
    overwrite: bool = False,
    rules: RulesLike = None,
    first_replica: Iterable[str] = (),
) -> None:
    """Writes `state` to the directory `path`. Every rank calls it; it returns once the checkpoint is durable.

    Args:
        overwrite: Replace a checkpoint that is already there. It stays whole until the new one is.
        rules: How the state's tensors relate to the stored ones: a list of rules, or a TOML file of them.
        first_replica: Patterns of names that may differ between ranks; the lowest rank's copy is saved.
    """
    _begin_save(path, state, overwrite, rules, first_replica).run()


def save_async(
    path: str | os.PathLike[str],
    state: Any,
    *,
    overwrite: bool = False,
    rules: RulesLike = None,
    first_replica: Iterable[str] = (),
) -> PendingSave:
    """Like `save`, but returns as soon as `state` may change, and writes in the background.

    A failure is raised on every rank by `.result()` or by the next save or load, or else reported at exit.
    """
    return start_in_background(_begin_save(path, state, overwrite, rules, first_replica))


def load(
    path: str | os.PathLike[str],
    state: State,
    *,
    strict: bool = True,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    on_report: Callable[[LoadReport], object] | None = None,
) -> State:
    """Loads into the layout that `state` has, in place where the framework allows. Every rank calls it.

    Args:
        strict: If false, names that only one side has are allowed. Shapes and dtypes must always match.
        ignore: Patterns of names to leave out, in the state and in the checkpoint.
        rules: As for `save`.
        on_report: Called with an account of what was loaded. Without it, anything surprising is logged.
    """
    ranks = settled_ranks()
    options = ranks.together(lambda: LoadOptions(strict, NameFilter(ignore), rules=as_rules(rules)))
    loaded: State
    loaded, report = Load(ranks, lambda: open_source(path), state, options).run()
    if on_report is not None:
        on_report(report)
    elif ranks.rank == 0:
        warn_of_surprises(path, report)
    return loaded


def read(path: str | os.PathLike[str], *, rules: RulesLike = None) -> Mapping[str, Any]:
    """A lazy mapping from each name to a whole NumPy array or a plain value. Needs no framework and no other rank.

    Args:
        rules: `Merge` rules, for Cosmos `_mp_N` files.
    """
    return Contents(open_merged(path, rules))


def warn_of_surprises(path: object, report: LoadReport) -> None:
    if report.missing or report.notes:
        missing = [f"{name}: missing from the checkpoint, so it is as it was" for name in report.missing]
        _log.warning("loaded %s with differences:%s", path, bullet_list([*report.notes, *missing]))


def _begin_save(
    path: str | os.PathLike[str], state: Any, overwrite: bool, rules: RulesLike, first_replica: Iterable[str]
) -> Save:
    ranks = settled_ranks()
    with _warning_if_left_alone(ranks):
        options = ranks.together(lambda: SaveOptions(overwrite, NameFilter(first_replica), as_rules(rules)))
    return Save(ranks, path, state, options)


@contextmanager
def _warning_if_left_alone(ranks: Collectives) -> Iterator[None]:
    """`if rank == 0: save(...)` is a habit from torch.save."""
    message = "rank %d has waited %d s for the others to begin a save; every rank must call it"
    timer = threading.Timer(_PATIENCE_SECONDS, _log.warning, (message, ranks.rank, _PATIENCE_SECONDS))
    if ranks.size > 1:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
