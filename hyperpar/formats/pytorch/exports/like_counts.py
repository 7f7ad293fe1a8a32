"""Lets the counts that are taken from the checkpoint that the export is to be like go on from the source's step."""

from collections.abc import Mapping

from hyperpar.formats.pytorch.exports.contents import Entry
from hyperpar.formats.pytorch.exports.reading import STEP_KEYS

_PHASES = "._schedulers."


def continued_count(name: str, like: Mapping[str, Entry], step: int) -> int | None:
    """What a whole number would be at that step. It is None if that is no count of steps."""
    key = name.rpartition(".")[2]
    if key in STEP_KEYS:
        return step
    if key == "last_batch_iteration":  # DeepSpeed's schedulers start at -1
        return step - 1
    own_steps = step - _start_of_phase(name, like)
    if own_steps < 0:  # a phase is reset as it starts
        return None
    if key == "_step_count":  # a scheduler takes one step as it is made
        return own_steps + 1
    return own_steps if key == "last_epoch" else None


def _start_of_phase(name: str, like: Mapping[str, Entry]) -> int:
    """Each scheduler within a `SequentialLR` counts from its milestone."""
    outer, is_within, rest = name.rpartition(_PHASES)
    if not is_within:
        return 0
    entry = like.get(f"{outer}._milestones")
    milestones = entry.content if entry is not None and isinstance(entry.content, list | tuple) else []
    starts = {str(phase): start for phase, start in enumerate(milestones, 1) if type(start) is int}
    return _start_of_phase(outer, like) + starts.get(rest.partition(".")[0], 0)
