"""What the entries of a run's directory are called."""

import re

from hyperpar.errors import DamagedError
from hyperpar.storage import Storage

LATEST_POINTER = "latest_checkpoint.txt"
"""The file in a run's directory that names its latest step."""

_STEP = re.compile(r"step_(\d{9,19})", re.ASCII)
_MAX_POINTER_BYTES = 256


def step_name(step: int) -> str:
    """Names a step's directory.

    Args:
        step: The step.

    Returns:
        The name.

    Examples:
        >>> step_name(120)
        'step_000000120'
    """
    return f"step_{step:09d}"


def parse_step_name(name: str) -> int | None:
    """Reads the step from a directory's name.

    Args:
        name: The name, without a folder.

    Returns:
        The step, or None unless `step_name` would give exactly this name.
    """
    match = _STEP.fullmatch(name)
    if match is None:
        return None
    step = int(match[1])
    return step if step_name(step) == name else None


def wrong_name_fault(path: str, saved_step: int | None) -> str | None:
    """A sentence on a checkpoint whose directory has another step's name than the one that it was saved as."""
    named_step = parse_step_name(path.rstrip("/").rpartition("/")[2])
    if named_step is None or saved_step is None or named_step == saved_step:
        return None
    return (
        f"{path} has the name of step {named_step}, but was saved as step {saved_step}, so it has been copied or "
        f"renamed. Move it out of the run's directory, or call it {step_name(saved_step)} if that name is free. "
        "To go back to an earlier step, use roll_back or `hyperpar rollback`"
    )


def read_pointer(storage: Storage, pointer: str = LATEST_POINTER) -> str | None:
    """The name that a run's pointer holds; None if there is no pointer."""
    if storage.size(pointer) is None:
        return None
    try:
        return _read_name(storage, pointer)
    except DamagedError:  # on an object store, a running job has replaced it between the two requests of a read
        return _read_name(storage, pointer)


def _read_name(storage: Storage, pointer: str) -> str:
    file = storage.open(pointer)
    return file.read(0, min(file.size, _MAX_POINTER_BYTES)).decode("utf-8-sig", "replace").strip()
