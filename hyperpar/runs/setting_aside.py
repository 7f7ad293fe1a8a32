"""Moves steps out of a run's way without deleting them. They go to numbered folders, where they still load."""

from collections.abc import Container
from itertools import count

from hyperpar.errors import NotFoundError
from hyperpar.formats.run_record import NO_STEP, SET_ASIDE_NAME, Claim, folder_name
from hyperpar.formats.step_names import LATEST_POINTER
from hyperpar.runs.claims import check_claim
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.runs.run import Run
from hyperpar.storage.moving import Guard


def finish_cut(run: Run, claim: Claim, spared: Container[int] = ()) -> dict[int, str]:
    """Moves the steps that a claim has set aside, and turns the pointer back.

    Readers pass over those steps from the moment of the claim. If this is interrupted, the next claim takes it on.

    Args:
        run: The run.
        claim: This job's claim.
        spared: Steps that may stay where they are.

    Returns:
        Each step's new path, oldest first.
    """
    cut = claim.cut
    if cut is None:
        return {}

    def guard() -> None:
        check_claim(run, claim)

    moved = {}
    for step in reversed(run.own.begun()):
        if step > cut.last_step and step not in spared:
            path = set_aside(run, step, cut.folder, guard)
            if path is not None:
                moved[step] = path

    pointed_at = run.own.pointed_at()
    if claim.rollback_to is not None or (pointed_at is not None and pointed_at > cut.last_step):
        guard()
        _turn_pointer_back(run, claim, cut.last_step)
    run.record.finish_cut(claim)
    return moved


def set_aside(run: Run, step: int, folder_number: int, guard: Guard) -> str | None:
    """Moves one step, and returns its new path; or None, if there is no checkpoint of it to move."""
    fingerprint = run.own.fingerprint(step)
    if fingerprint is None:
        return None
    place = _place_for(run, step, fingerprint, folder_number)
    try:
        run.own.move(step, place.storage, guard)
    except NotFoundError:
        if run.own.fingerprint(step) == fingerprint:
            raise
        return None  # the job that had the run has just moved or pruned it
    run.record.remove_entry(step)
    return place.path(step)


def set_aside_stores(run: Run) -> list[OwnStepStore]:
    """A store for each folder of steps that have been set aside, oldest first."""
    folders = run.storage.child(SET_ASIDE_NAME)
    children = map(folders.child, folders.names())
    return [run.own.at(child) for child in children if child.kind() == "directory"]


def _place_for(run: Run, step: int, fingerprint: str, folder_number: int) -> OwnStepStore:
    """The cut's folder, unless another checkpoint of the step is already there."""
    folders = run.storage.child(SET_ASIDE_NAME)
    places = (run.own.at(folders.child(folder_name(number))) for number in count(folder_number))
    return next(place for place in places if place.fingerprint(step) in (None, fingerprint))


def _turn_pointer_back(run: Run, claim: Claim, last_step: int) -> None:
    """If no step remains, the pointer names one that is gone, so that no resume starts afresh in silence."""
    is_another_tools = any(last_step in run.other_steps(name, claim) for name in run.other_store_names)
    if is_another_tools and not run.own.is_committed(last_step):
        run.storage.delete([LATEST_POINTER])
    elif last_step != NO_STEP:
        run.own.point_at(last_step)
