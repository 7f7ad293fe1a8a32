"""What one Checkpointer last knew of its run."""

from dataclasses import dataclass


@dataclass
class Standing:
    """A job may load from its run through another Checkpointer, or with `load`, only in order to evaluate a step.

    The Checkpointer that trains must not take that for a resume, or it would save over a rollback or a takeover.
    """

    claim_number: int | None = None
    """That of the latest claim at its last save or resume."""
    finite_step: int | None = None
    """The step that it resumed from, if that proved finite."""
