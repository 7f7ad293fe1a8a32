"""The names that `ModelCheckpoint` gives its files: `<prefix>-<epoch>_<batch>.ckpt`, with both counted from 1.

A run that finds its prefix in the directory adds `_1` to it, the next one `_2`, and so on.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

GRAPH_SUFFIX = "-graph.meta"
"""In graph mode, a run also writes its graph under its prefix."""

_STEP_FILE = re.compile(r"(?!\.)(.*)-(\d{1,9})_(\d{1,12})(_breakpoint)?\.(?:ckpt|safetensors)", re.ASCII)
_NUMBERED_PREFIX = re.compile(r"(.*)_(\d{1,6})", re.ASCII)
_RANK_FOLDER = re.compile(r"rank_?(\d{1,7})", re.ASCII)
_RANK_IN_NAME = re.compile(r"rank_?\d+", re.ASCII)


class StepFile(NamedTuple):
    name: str
    prefix: str
    """Without the number of a rerun, or of a rank."""
    rerun: int
    epoch: int
    batch: int
    is_breakpoint: bool
    """Whether `exception_save` wrote it as the run failed, perhaps in the middle of that batch."""

    @property
    def position(self) -> tuple[int, int, int, bool]:
        """What the ranks' files of one step have in common. It sorts them from the oldest."""
        return self.rerun, self.epoch, self.batch, self.is_breakpoint


def is_step_file(name: str) -> bool:
    return _STEP_FILE.fullmatch(name) is not None


def step_files(names: Iterable[str]) -> list[StepFile]:
    """The steps in a directory's listing, oldest first."""
    matches = [match for name in names if (match := _STEP_FILE.fullmatch(name))]
    prefixes = {match: _RANK_IN_NAME.sub("rank", match[1]) for match in matches}
    distinct = set(prefixes.values())
    reruns = {prefix: _without_rerun(prefix, distinct) for prefix in distinct}
    found = [
        StepFile(match[0], *reruns[prefix], int(match[2]), int(match[3]), match[4] is not None)
        for match, prefix in prefixes.items()
    ]
    return sorted(found, key=lambda file: file.position)


def _without_rerun(prefix: str, all_prefixes: set[str]) -> tuple[str, int]:
    """A lone `resnet_50` is no rerun, and neither is `net_1` beside `net_0`, which MindSpore would never make."""
    match = _NUMBERED_PREFIX.fullmatch(prefix)
    if match is None or f"{match[1]}_0" in all_prefixes:
        return prefix, 0
    stem = match[1]
    numbered = [other for other in all_prefixes if (own := _NUMBERED_PREFIX.fullmatch(other)) and own[1] == stem]
    return (stem, int(match[2])) if stem in all_prefixes or len(numbered) > 1 else (prefix, 0)


def rank_folders(names: Iterable[str]) -> dict[int, str]:
    folders = {int(match[1]): name for name in names if (match := _RANK_FOLDER.fullmatch(name))}
    return dict(sorted(folders.items()))


def names_a_rank(file_name: str) -> bool:
    return _RANK_IN_NAME.search(file_name) is not None
