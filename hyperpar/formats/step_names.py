"""What the entries of a run's directory are called."""

import re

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


def read_pointer(storage: Storage) -> str | None:
    """The name that a run's pointer holds; None if there is no pointer."""
    if storage.size(LATEST_POINTER) is None:
        return None
    file = storage.open(LATEST_POINTER)
    return file.read(0, min(file.size, _MAX_POINTER_BYTES)).decode("utf-8-sig", "replace").strip()
