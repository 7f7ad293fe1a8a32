"""The file `latest_checkpointed_iteration.txt`, which Megatron, verl and MindFormers write after each save."""

import re
from collections.abc import Sequence

from hyperpar.formats.found_steps import numbered
from hyperpar.formats.step_names import read_pointer
from hyperpar.storage import Storage

TRACKER = "latest_checkpointed_iteration.txt"


def tracked_folders(
    storage: Storage, names: Sequence[str], prefix: str, digits: int = 1
) -> tuple[dict[int, str], int | None]:
    """The folders of a run, but for those after the tracked step, whose saves did not finish.

    The tracked step is there even if its folder has gone, so that a resume reports the loss.

    Args:
        storage: The run's directory.
        names: Its listing.
        prefix: What comes before the step in a folder's name.
        digits: The least number of digits with which the tool writes a step.

    Returns:
        The folders by step, and the tracked step. That is None if the tracker is missing or holds no number.
    """
    folders = dict(numbered(names, prefix))
    text = read_pointer(storage, TRACKER) if folders and TRACKER in names else None
    if text is None or not re.fullmatch(r"\d{1,18}", text, re.ASCII):
        return folders, None
    tracked = int(text)
    folders.setdefault(tracked, f"{prefix}{tracked:0{digits}d}")
    return {step: name for step, name in folders.items() if step <= tracked}, tracked


def step_in_name(path: str, prefix: str) -> int | None:
    """The step that a folder is named for, if any."""
    return next((step for step, _ in numbered([path.rstrip("/").rpartition("/")[2]], prefix)), None)
