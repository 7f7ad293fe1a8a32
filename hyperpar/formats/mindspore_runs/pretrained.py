"""Tells published weights from a run. They often keep the name that `ModelCheckpoint` gave them."""

from collections.abc import Sequence

from hyperpar.errors import HyperparError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.slots import find_slots_of_run
from hyperpar.formats.mindspore_runs.file_names import GRAPH_SUFFIX, StepFile, step_files
from hyperpar.formats.mindspore_runs.flat import open_flat
from hyperpar.formats.mindspore_runs.progress import progress_of


def pretrained_files(files: Files, names: Sequence[str]) -> list[str]:
    """The files of a directory that are named as steps, but have no sign of a run in them or beside them."""
    steps = step_files(names)
    lone = [file.name for file in steps if _stands_alone(file, steps, names)]
    return [name for name in lone if _holds_only_weights(files, name)]


def _stands_alone(file: StepFile, steps: Sequence[StepFile], names: Sequence[str]) -> bool:
    """A run in its first epoch may have saved only once, and a run of two networks saves both at each step."""
    if file.epoch <= 1 or file.is_breakpoint:
        return False
    others = (other for other in steps if other is not file)
    has_sibling = any(other.prefix == file.prefix or other.position == file.position for other in others)
    return not has_sibling and file.prefix + GRAPH_SUFFIX not in names


def _holds_only_weights(files: Files, name: str) -> bool:
    try:
        flat = open_flat(files, name).with_usual_names()
        return progress_of(flat).step is None and not find_slots_of_run(flat.reader.metadata.tensors)
    except HyperparError:  # the resume then says what is wrong
        return False
