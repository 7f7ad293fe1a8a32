"""Loads the newest checkpoint of a run that is whole."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from hyperpar.checkpoint.loading.load import PreparedLoad, prepare_load, run_load
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.loading.request import LoadOptions
from hyperpar.checkpoint.step_store import SavedStep
from hyperpar.errors import DamagedError, bullet_list
from hyperpar.formats.reader import Reader
from hyperpar.formats.source import as_reader
from hyperpar.formats.step_names import LATEST_POINTER
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.lifecycle import slow_work
from hyperpar.runs.run import Run

State = TypeVar("State")
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Resumed(Generic[State]):
    """What `Checkpointer.resume` did.

    Args:
        step: The step that was loaded. It is None on a fresh start, and on a start from weights alone.
        state: The loaded state. Always use this, since immutable arrays and numbers cannot be changed in place.
        report: An account of the load.
        path: The checkpoint that was loaded, if any.
    """

    step: int | None
    state: State
    report: LoadReport
    path: str | None = None


class _Survey(msgspec.Struct, frozen=True):
    saved: list[SavedStep]
    has_pointer: bool


@slow_work()
def resume_newest(
    ranks: Collectives, run: Run, state: State, options: LoadOptions, damaged: set[int]
) -> Resumed[State] | None:
    """Tries the steps from the newest back, and adds those that it passes over to `damaged`. It is collective.

    Returns:
        None if nothing was ever saved.

    Raises:
        DamagedError: If something was, and no step is whole.
    """
    survey = _survey(ranks, run)
    faults: list[str] = []
    is_partly_overwritten = False
    for step, store_name in survey.saved:
        store = run.stores[store_name]
        is_first_read = not is_partly_overwritten
        try:
            reader = as_reader(ranks.together(partial(store.open, step)))
            prepared = prepare_from(ranks, run, reader, state, options)
            is_partly_overwritten = True
            loaded, report = run_load(ranks, prepared)
        except DamagedError as error:
            damaged.add(step)
            faults.append(f"step {step}: {error}")
            if ranks.rank == 0:
                _log.warning("PASSING OVER the damaged checkpoint %s: %s", store.path(step), error)
            continue
        if not is_first_read:
            ranks.together(partial(_refuse_leftovers, report, store.path(step)))
        notes = (*(f"passed over {fault}" for fault in faults), *report.notes)
        return Resumed(step, loaded, replace(report, notes=notes), store.path(step))

    if not faults and not survey.has_pointer:
        return None
    reasons = faults or [f"{LATEST_POINTER} is there, but the step it was written for is not"]
    raise DamagedError(
        f"{run.own.storage.location} has had checkpoints, but none is whole:{bullet_list(reasons)}\n"
        "Restore one from a copy, or start afresh in another directory"
    )


def prepare_from(ranks: Collectives, run: Run, reader: Reader, state: Any, options: LoadOptions) -> PreparedLoad:
    """Prepares a load in the way of the run's own store. It is collective."""
    request = run.own.request_load(ranks, reader, state, options)
    return prepare_load(ranks, lambda: request)


def _survey(ranks: Collectives, run: Run) -> _Survey:
    """Only rank 0 looks, so that all ranks try the same steps."""

    def look() -> bytes:
        if ranks.rank != 0:
            return b""
        return msgspec.msgpack.encode(_Survey(run.survey(), run.own.has_pointer()))

    return msgspec.msgpack.decode(ranks.gather_from(look)[0], type=_Survey)


def _refuse_leftovers(report: LoadReport, path: str) -> None:
    if report.missing:
        raise DamagedError(
            f"{path} lacks names that may now hold data from the damaged checkpoint after it:"
            f"{bullet_list(report.missing)}\nMove the damaged checkpoint away, and start again"
        )
