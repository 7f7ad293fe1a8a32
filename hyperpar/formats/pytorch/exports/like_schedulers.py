"""Lets the counts that are taken from `--like` go on from the source's step, and warns that the rates do not."""

from collections.abc import Collection, Mapping

from hyperpar.formats.pytorch.exports.contents import Contents, Entry
from hyperpar.formats.pytorch.exports.reading import STEP_KEYS

_PHASES = "._schedulers."


def rate_warnings(source: Contents, like: Contents, filled: Collection[str]) -> list[str]:
    """A rate follows from the program's code, so no checkpoint tells what it would be at another step.

    Args:
        source: The source.
        like: The other checkpoint.
        filled: The leaves that were taken from there.
    """
    groups = [group for optimizer in source.optimizers for group in optimizer.groups]
    lacks_rates = bool(like.optimizers) and not (groups and all("lr" in group.settings for group in groups))
    warnings = []
    for prefix in like.scheduler_prefixes():
        # Each release of PyTorch has other private flags, so those do not show that the schedule is another.
        taken = [name for name in filled if name.startswith(prefix) and not name.rpartition(".")[2].startswith("_")]
        if taken or lacks_rates:
            remedy = _rate_remedy([name.removeprefix(prefix) for name in like.entries if name.startswith(prefix)])
            warnings.append(
                f"warning: the rates of {prefix.removesuffix('.')} depend on --like, and are not worked out for the "
                f"source's step. {remedy}"
            )
    return warnings


def _rate_remedy(keys: Collection[str]) -> str:
    """How a program gets the right rates for its step, if its scheduler's `state_dict` has these keys."""
    if "last_batch_iteration" in keys:  # one of DeepSpeed's own
        return "After the load, call scheduler.step(scheduler.last_batch_iteration)"
    if "num_bad_epochs" in keys:  # ReduceLROnPlateau follows a metric, and so cannot be replayed
        return "Set the optimizer's rates after the load"
    return (
        "After the load, set each group's lr to its initial_lr, make the scheduler anew, and call its step() once for "
        "each step or epoch that it should have counted"
    )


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
