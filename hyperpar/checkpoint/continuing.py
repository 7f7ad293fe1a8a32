"""Remembers which runs this job has loaded from, since only then may it prune the steps of earlier jobs.

This belongs to the process and not to a Checkpointer, because a program may make a new one for each save.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from hyperpar.checkpoint.step_store import SavedStep
from hyperpar.formats.run_record import NO_STEP
from hyperpar.storage import Storage


@dataclass(frozen=True)
class Footing:
    """How a run stood when this job loaded from it."""

    claim_number: int
    last_step: int
    """Its latest step that was not found to be damaged."""
    is_resume: bool
    """A plain `load` may have been only for an evaluation, and so says less about where training stands."""
    faults: Mapping[SavedStep, str] = field(default_factory=dict)
    """What is wrong with each later step."""


_footings: dict[str, Footing] = {}


def run_key(run: Storage) -> str:
    """The same text for every path that leads to a run."""
    return run.location if run.remote else os.path.realpath(run.location)


def note_footing(run: Storage, footing: Footing) -> None:
    earlier = _footings.get(run_key(run))
    has_resumed_a_step = earlier is not None and earlier.is_resume and earlier.last_step != NO_STEP
    adds_nothing = earlier is not None and not footing.is_resume and footing.claim_number == earlier.claim_number
    if not (has_resumed_a_step and adds_nothing):
        _footings[run_key(run)] = footing


def take_footing(run: Storage) -> Footing | None:
    """What has been noted since this was last called."""
    return _footings.pop(run_key(run), None)


os.register_at_fork(after_in_child=_footings.clear)  # a forked process is another job
