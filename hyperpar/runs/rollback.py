"""Makes an earlier step a run's latest."""

from typing import NamedTuple

import msgspec

from hyperpar.checkpoint.step_store import SavedStep
from hyperpar.errors import NotFoundError
from hyperpar.formats.run_record import Claim
from hyperpar.runs.claims import draft_claim, try_claim
from hyperpar.runs.run import Run
from hyperpar.runs.setting_aside import finish_cut, set_aside_stores

_SHOWN_STEPS = 10


class Rollback(NamedTuple):
    claim: Claim
    set_aside: list[tuple[int, str]]
    """Each later step, with the path at which it now is."""


def find_step(run: Run, step: int) -> SavedStep:
    """The checkpoint that a resume would load after a rollback to a step.

    Raises:
        NotFoundError: If the run has none.
    """
    claim = run.record.latest_claim()
    cut = run.unfinished_cut(claim)
    if cut is not None and step > cut.last_step:
        raise NotFoundError(
            f"cannot go back to step {step}: the steps after {cut.last_step} are being set aside. If that was "
            f"interrupted, {run.rollback_command(cut.last_step)} finishes it"
        )
    # Another tool's step counts even if it is hidden, since nothing else could bring it back.
    for name in sorted(run.stores, key=lambda name: name in run.other_store_names):
        store = run.stores[name]
        has_step = run.own.is_committed(step) if store is run.own else step in store.saved()
        if has_step:
            return SavedStep(step, name)
    raise _no_such_step_error(run, step, claim)


def was_rolled_back_to(run: Run, step: int) -> bool:
    return any(claim.rollback_to == step for claim in run.record.all_claims())


def roll_back_to(run: Run, found: SavedStep, *, is_command: bool) -> Rollback:
    """Takes the run from whichever job has it, and sets the later steps aside. One process calls this.

    Args:
        run: The run.
        found: The step, which the caller has found to be whole.
        is_command: Whether this process will not go on to train.
    """
    while True:
        # A running job may have pruned the step since the caller looked. Once it has lost the run, it prunes no more.
        find_step(run, found.step)
        latest = run.record.latest_claim()
        claim = draft_claim(run, latest, found.step, is_rollback=True, is_command=is_command)
        if found.store_name in claim.hidden:
            still_hidden = [step for step in claim.hidden[found.store_name] if step != found.step]
            claim = msgspec.structs.replace(claim, hidden={**claim.hidden, found.store_name: still_hidden})
        if try_claim(run, claim):
            break

    set_aside = list(finish_cut(run, claim).items())
    for name, steps in claim.hidden.items():
        earlier = () if latest is None else latest.hidden.get(name, ())
        set_aside += [(step, run.stores[name].path(step)) for step in steps if step not in earlier]
    return Rollback(claim, sorted(set_aside))


def _no_such_step_error(run: Run, step: int, claim: Claim | None) -> NotFoundError:
    start = f"cannot go back to step {step}:"
    for store in reversed(set_aside_stores(run)):
        if store.is_committed(step):
            return NotFoundError(
                f"{start} it has been set aside as {store.path(step)}. To return to it, move it to "
                f"{run.own.path(step)}, and roll back to it then"
            )
    steps = set(run.own.saved()).union(*(run.other_steps(name, claim) for name in run.other_store_names))
    if not steps:
        return NotFoundError(f"{start} {run.storage.location} has no steps. Give the directory of a run")
    nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:_SHOWN_STEPS])
    return NotFoundError(
        f"{start} {run.storage.location} has no checkpoint of it. The nearest that it has are "
        f"{', '.join(map(str, nearest))}; choose one of those"
    )
