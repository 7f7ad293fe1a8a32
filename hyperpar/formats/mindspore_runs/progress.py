"""How far a run had got when it wrote a checkpoint.

A file's name has only the epoch and the batch within it, so the step comes from the counters inside. Each of those can
fall behind, but none runs ahead: `step_num` starts again in a rerun, and an optimizer does not count a batch that
overflowed. So the greatest is taken.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from hyperpar.formats.mindspore.slots import COUNTERS, may_be_one_behind, update_count
from hyperpar.formats.mindspore_runs.file_names import StepFile
from hyperpar.formats.mindspore_runs.flat import Flat
from hyperpar.formats.run_names import BATCHES, EPOCH, SAMPLES, STEP

_STEP_NUM = "step_num"
_SCALER_COUNTER = "current_iterator_step"  # it starts at 1
_GLOBAL_BATCH = "global_batch_size"  # only MindFormers stores it
_NUMBERS = (*COUNTERS, _STEP_NUM, _SCALER_COUNTER, _GLOBAL_BATCH)


class Progress(NamedTuple):
    step: int | None
    more_values: Mapping[str, Any] = {}
    """The data's position and the like, under hyperpar's names."""
    notes: Sequence[str] = ()

    def values(self) -> dict[str, Any]:
        return {} if self.step is None else {STEP: self.step, **self.more_values}


def progress_of(flat: Flat, file: StepFile | None = None, siblings: Sequence[StepFile] = ()) -> Progress:
    """Works out the step and the data's position.

    Args:
        flat: The checkpoint.
        file: Its name, if `ModelCheckpoint` chose that.
        siblings: All the steps in its directory.
    """
    numbers = flat.with_usual_names().numbers(_NUMBERS.__contains__)
    counts = _counts(numbers, file)
    step = max(counts.values(), default=0)
    if file is None and not counts:
        return Progress(None)
    notes: list[str] = []
    if file is not None and not step:
        step, notes = _from_name(file, siblings)
    elif len(set(counts.values()) - {0}) > 1:
        shown = ", ".join(f"{source} gives {count}" for source, count in counts.items())
        notes = [f"the step is taken to be {step}, the greatest count: {shown}"]
    elif may_be_one_behind(numbers) and len(counts) == 1:
        notes = [f"the optimizer's count is {step}; if it is mint's AdamW, which counts from -1, the step is one more"]

    # MindFormers numbers its files by the steps that it sinks to the device at once, and not by epochs.
    if _GLOBAL_BATCH in numbers:
        return Progress(step, {SAMPLES: step * _count(numbers[_GLOBAL_BATCH])}, notes)
    if file is None:
        return Progress(step, {}, notes)
    if file.is_breakpoint:
        return Progress(
            step, {}, [*notes, f"{file.name} was saved as the run failed, perhaps in the middle of an update"]
        )
    ends_epoch = any(counts.values()) and file.epoch > 1 and step == file.epoch * file.batch
    position = {EPOCH: file.epoch, BATCHES: 0} if ends_epoch else {EPOCH: max(file.epoch - 1, 0), BATCHES: file.batch}
    return Progress(step, position, [*notes, *_notes_on_position(file, step)])


def guess_step(file: StepFile, siblings: Sequence[StepFile]) -> int:
    return max(file.epoch - 1, 0) * _guess_epoch_length(file, siblings) + file.batch


def _counts(numbers: Mapping[str, Any], file: StepFile | None) -> dict[str, int]:
    counts = {}
    updates = update_count(numbers)
    if updates is not None:
        counts["the optimizer"] = updates
    # At a breakpoint, `step_num` is the batch within the epoch, and that batch may not have been finished.
    is_breakpoint = file is not None and file.is_breakpoint
    if _STEP_NUM in numbers and not is_breakpoint:
        counts[_STEP_NUM] = _count(numbers[_STEP_NUM])
    if _SCALER_COUNTER in numbers:
        counts["the loss scaler"] = max(_count(numbers[_SCALER_COUNTER]) - 1, 0)
    if file is not None and file.epoch == 1 and not is_breakpoint and any(counts.values()):
        counts["the file's name"] = file.batch
    return counts


def _count(number: Any) -> int:
    return int(number) if number.dtype.kind in "iuf" and 0 <= number < 2**63 else 0


def _from_name(file: StepFile, siblings: Sequence[StepFile]) -> tuple[int, list[str]]:
    step = guess_step(file, siblings)
    if file.epoch <= 1 and not file.rerun:
        return step, []
    note = (
        f"step {step} is a GUESS: {file.name} holds no count of steps, so its run is taken to have begun at step 0, "
        f"with {_guess_epoch_length(file, siblings)} batches in an epoch. If that is wrong, work the step out from "
        f"{EPOCH} and {BATCHES}"
    )
    return step, [note]


def _guess_epoch_length(file: StepFile, siblings: Sequence[StepFile]) -> int:
    """Saves are evenly spaced, which gives the length if two that follow each other lie in neighbouring epochs."""
    own_run = [other for other in siblings if (other.prefix, other.rerun) == (file.prefix, file.rerun)]
    pairs = list(pairwise(other for other in own_run if not other.is_breakpoint))
    longest_seen = max(other.batch for other in (file, *own_run))
    # The save at the end of training comes early, so the widest gap is the interval.
    interval = max((after.batch - before.batch for before, after in pairs if before.epoch == after.epoch), default=0)
    lengths = [before.batch + interval - after.batch for before, after in pairs if after.epoch == before.epoch + 1]
    return max(longest_seen, *lengths[:1], 0)


def _notes_on_position(file: StepFile, step: int) -> list[str]:
    earlier_epochs = file.epoch - 1
    earlier_steps = step - file.batch
    if earlier_epochs > 0:
        length, rest = divmod(earlier_steps, earlier_epochs)
        fits = not rest and length >= file.batch
    else:
        fits = not earlier_steps
    source = f"{EPOCH} and {BATCHES} come from the name {file.name}"
    if not fits:
        return [f"{source}, which does not fit step {step}, as after a rerun or after updates that were skipped"]
    return [f"{source}, and are wrong if that rerun began in the middle of an epoch"] if file.rerun else []
