"""Gives each of a directory's `ModelCheckpoint` files its step, opening as few of them as will do."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from hyperpar.errors import HyperparError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore_runs.file_names import StepFile
from hyperpar.formats.mindspore_runs.flat import open_flat
from hyperpar.formats.mindspore_runs.progress import guess_step, progress_of
from hyperpar.storage import Storage

_ALWAYS_OPENED = 3


class Step(NamedTuple):
    number: int
    file: StepFile


def number_steps(storage: Storage, paths: Mapping[StepFile, str]) -> list[Step]:
    """Oldest first. A file that cannot be read gets an estimate, so that a resume tries it, and says what is wrong."""
    files = Files(storage)
    siblings = sorted(paths, key=lambda file: file.position)

    @cache
    def read_step(file: StepFile) -> int | None:
        try:
            return progress_of(open_flat(files, paths[file]), file, siblings).step
        except HyperparError:
            return None

    steps: list[Step] = []
    for _, same_run in groupby(siblings, lambda file: file.rerun):
        run = list(same_run)
        by_name = _steps_by_name([file for file in run if not file.is_breakpoint], read_step)
        for file in run:
            number = by_name[file] if file in by_name else read_step(file)
            steps.append(Step(_estimate(file, steps, siblings) if number is None else number, file))
    return steps


def _steps_by_name(run: Sequence[StepFile], read_step: Callable[[StepFile], int | None]) -> dict[StepFile, int]:
    """If the first file and the last few agree on the length of an epoch, the names give all the steps."""
    latest = read_step(run[-1]) if run else None
    if latest is None:
        return {}
    length = (latest - run[-1].batch) // max(run[-1].epoch - 1, 1)
    steps = {file: (file.epoch - 1) * length + file.batch for file in run}
    is_regular = all(read_step(file) == steps[file] for file in (run[0], *run[-_ALWAYS_OPENED:]))
    return steps if is_regular else {}


def _estimate(file: StepFile, earlier: Sequence[Step], siblings: Sequence[StepFile]) -> int:
    guess = guess_step(file, siblings)
    if not earlier:
        return guess
    before = earlier[-1]
    is_same_run = before.file.rerun == file.rerun
    return before.number + max(1, guess - guess_step(before.file, siblings) if is_same_run else 1)


def without_replaced(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """A rerun replaces what earlier runs saved from its own first step on, as when it started afresh or went back."""
    current: list[Step] = []
    replaced = []
    for step in steps:
        # A breakpoint adds nothing to a regular save of the same step.
        if step.file.is_breakpoint and current and current[-1].number >= step.number:
            continue
        while current and current[-1].number >= step.number:
            replaced.append(current.pop())
        current.append(step)
    return current, replaced
