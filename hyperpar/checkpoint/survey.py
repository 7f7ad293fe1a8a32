"""Finds a run's latest step. `resume`, `load`, `read` and the commands all ask here, so that they agree."""

import logging
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from hyperpar.checkpoint.listed_store import ListedStepStore
from hyperpar.checkpoint.step_store import AS_FOUND, SavedStep, StepStore, open_stores
from hyperpar.errors import DamagedError, NotFoundError, bullet_list
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_record import SET_ASIDE_NAME, Claim, Cut, RunRecord
from hyperpar.formats.source import as_reader
from hyperpar.formats.step_names import LATEST_POINTER, read_pointer
from hyperpar.storage import Storage

Result = TypeVar("Result")

_MAX_RESTARTS = 3
_log = logging.getLogger("hyperpar")


class Survey(msgspec.Struct, frozen=True):
    """One look at a run."""

    claim_number: int
    """That of the latest claim, or 0. It is read before the steps, so a job that starts meanwhile is noticed later."""
    latest: SavedStep | None
    fingerprint: str | None
    """The latest step's, if that is one of the run's own."""
    pointer: str | None
    unfinished: list[int]
    """The steps after the latest whose saves have begun, but not finished."""


class RunView:
    """A run's directory as those who read it see it.

    Attributes:
        stores: Every store of steps that applies, by name.
        own: The one into which a Checkpointer saves, unless a plugin has hidden it.
    """

    own: ListedStepStore | None

    def __init__(self, storage: Storage, stores: Mapping[str, StepStore]) -> None:
        self.storage = storage
        self.stores = stores
        self.record = RunRecord(storage)
        self.own = next((store for store in stores.values() if isinstance(store, ListedStepStore)), None)

    def survey(self, passed_over: Collection[SavedStep] = ()) -> Survey:
        """Finds the latest step that should be whole. The requests that it makes do not grow with the run's length."""
        claim = self.record.latest_claim()
        cut = self.unfinished_cut(claim)
        # Older steps are pruned only after the pointer has moved on, so the pointer is read before the listing.
        pointer = read_pointer(self.storage)
        unfinished: list[int] = []

        candidates = []
        for name, store in self.stores.items():
            steps = self._own_steps(pointer, unfinished) if store is self.own else self.other_steps(name, claim)
            for step in steps:
                is_being_set_aside = cut is not None and step > cut.last_step
                if not is_being_set_aside and SavedStep(step, name) not in passed_over:
                    candidates.append(SavedStep(step, name))
                    break

        # Of steps with one number, the run's own wins, as it was saved later. The others keep the stores' order.
        latest = max(candidates, key=lambda found: (found.step, self.is_own(found)), default=None)
        fingerprint = None
        if latest is not None:
            unfinished = [step for step in unfinished if step > latest.step]
            if self.own is not None and self.is_own(latest):
                fingerprint = self.own.fingerprint(latest.step)
        return Survey(0 if claim is None else claim.number, latest, fingerprint, pointer, unfinished)

    def other_steps(self, store_name: str, claim: Claim | None) -> list[int]:
        """The steps of another tool's store that are not set aside, newest first."""
        hidden = () if claim is None else claim.hidden.get(store_name, ())
        return sorted(set(self.stores[store_name].saved()).difference(hidden), reverse=True)

    def unfinished_cut(self, claim: Claim | None) -> Cut | None:
        """The cut whose steps are set aside by the record, but may not all have been moved yet."""
        cut = self.record.unfinished_cut(claim)
        if claim is None or cut is None:
            return None
        # A copy of the run may lack the file that says that the move ended. A step saved since then says so too.
        pointed_at = None if self.own is None else self.own.pointed_at()
        entry = None if pointed_at is None else self.record.entry(pointed_at)
        facts = None if entry is None else entry.facts
        has_saved_since = facts is not None and (facts.claim, facts.job) == (claim.number, claim.job)
        return None if has_saved_since else cut

    def was_found_damaged(self, found: SavedStep) -> bool:
        """Whether a resume has passed over the step. It may have been repaired since."""
        entry = self.record.entry(found.step) if self.is_own(found) else None
        return entry is not None and entry.damage is not None

    def is_own(self, found: SavedStep) -> bool:
        return self.stores[found.store_name] is self.own

    def path(self, found: SavedStep) -> str:
        return self.stores[found.store_name].path(found.step)

    def open(self, found: SavedStep) -> Reader:
        return as_reader(self.stores[found.store_name].open(found.step))

    def rollback_command(self, step: int | str) -> str:
        """For messages."""
        return f"`hyperpar rollback {shlex.quote(self.storage.location)} {step}`"

    def _own_steps(self, pointer: str | None, unfinished: list[int]) -> Iterator[int]:
        """Newest first, and only as far as they are wanted. The step of the pointer counts even if it is gone."""
        assert self.own is not None
        pointed_at = self.own.parse(pointer or "")
        begun = self.own.begun()
        if pointed_at is not None:
            begun = sorted({*begun, pointed_at}, reverse=True)
        for step in begun:
            if step == pointed_at or self.own.is_committed(step):
                yield step
            else:
                unfinished.append(step)


def look_at_run(storage: Storage) -> RunView:
    """The view of a program that has not been told how the run names its steps."""
    run = RunView(storage, open_stores(storage))
    pointer = read_pointer(storage)
    if pointer is None or (run.own is not None and run.own.parse(pointer) is not None):
        return run
    return under_other_names(run)


def under_other_names(run: RunView) -> RunView:
    """The view of a run whose steps do not have the native names; or the given view, if there are no such steps."""
    as_found = RunView(run.storage, open_stores(run.storage, AS_FOUND))
    if as_found.own is None:
        return run
    if as_found.own.pointed_at() is not None:
        return as_found
    has_native_steps = run.own is not None and bool(run.own.begun())
    return as_found if not has_native_steps and as_found.own.begun() else run


@dataclass(frozen=True)
class Latest(Generic[Result]):
    """The latest step that proved whole."""

    found: SavedStep
    result: Result
    survey: Survey
    faults: Mapping[SavedStep, str]
    """What is wrong with each later step."""
    notes: tuple[str, ...]


def try_from_latest(
    run: RunView,
    look: Callable[[Collection[SavedStep]], Survey],
    attempt: Callable[[SavedStep], Result],
    *,
    warns: bool = True,
) -> Latest[Result] | Survey:
    """Tries the steps from the newest back, until one is whole.

    Args:
        run: The run.
        look: Surveys it, leaving out the steps that it is given.
        attempt: Opens or loads a step. It raises `DamagedError` if that is not whole.
        warns: Whether this process logs what is passed over.

    Returns:
        The step; or only the survey, if the run has no steps.

    Raises:
        DamagedError: If it has some, and none is whole.
    """
    faults: dict[SavedStep, str] = {}
    restarts = 0
    survey = look(faults)
    while survey.latest is not None:
        found = survey.latest
        try:
            result = attempt(found)
        except DamagedError as error:
            # A step that a running job has just pruned, replaced or set aside is not damaged.
            again = look(faults)
            has_changed = (again.latest, again.fingerprint) != (found, survey.fingerprint)
            if has_changed and restarts == _MAX_RESTARTS:
                raise
            if has_changed:
                restarts += 1
                survey = again
                continue
            faults[found] = str(error)
            if warns:
                _log.warning("PASSING OVER the damaged checkpoint %s: %s", run.path(found), error)
            survey = look(faults)
            continue

        notes = [f"passed over step {other.step}: {fault}" for other, fault in faults.items()]
        pointer_note = _note_on_pointer(run, survey, found)
        if pointer_note is not None:
            notes.append(pointer_note)
            if warns:
                _log.warning("%s", pointer_note)
        return Latest(found, result, survey, faults, tuple(notes))

    if faults:
        raise none_is_whole_error(run, [f"step {found.step}: {fault}" for found, fault in faults.items()])
    return survey


def open_latest(run: RunView) -> Latest[Reader]:
    """Opens the latest step whose files are all there. Its data is checked only if a resume has found damage in it."""

    def open_whole(found: SavedStep) -> Reader:
        reader = run.open(found)
        reader.check_files()
        if run.was_found_damaged(found):
            check_data(reader)
        return reader

    latest = try_from_latest(run, run.survey, open_whole)
    if isinstance(latest, Survey):
        raise no_steps_error(run)
    return latest


def check_data(reader: Reader) -> None:
    """Reads a checkpoint until it finds damage, and raises that."""
    fault = next(reader.find_damage(), None)
    if fault is not None:
        raise DamagedError(fault)


def no_steps_error(run: RunView) -> NotFoundError:
    return NotFoundError(f"there is no checkpoint in {run.storage.location}: its steps have been removed or set aside")


def none_is_whole_error(run: RunView, reasons: list[str]) -> DamagedError:
    remedy = "Restore one from a copy"
    if run.storage.child(SET_ASIDE_NAME).names():
        remedy += f", move one back from {run.storage.path(SET_ASIDE_NAME)}"
    return DamagedError(
        f"{run.storage.location} has had checkpoints, but none is whole:{bullet_list(reasons)}\n"
        f"{remedy}, or start afresh in another directory"
    )


def _note_on_pointer(run: RunView, survey: Survey, found: SavedStep) -> str | None:
    """People edit the pointer to go back. It is not obeyed, since a crash after a commit leaves the same trace."""
    if run.own is None or survey.pointer is None:
        return None
    pointed_at = run.own.parse(survey.pointer)
    is_another_tools = pointed_at is None and not run.is_own(found)
    if is_another_tools or (pointed_at is not None and pointed_at >= found.step):
        return None
    command = run.rollback_command("STEP" if pointed_at is None else pointed_at)
    return (
        f"{LATEST_POINTER} holds {survey.pointer!r:.60}, but the run's latest step is {found.step}, and that is used. "
        f"To go back to an earlier step, call roll_back, or run {command}"
    )
