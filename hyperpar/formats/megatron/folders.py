"""The folders `mp_rank_TT[_PPP][_EEE]`, one for each tensor-parallel rank, pipeline stage and group of experts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.storage import Storage

FOLDER = re.compile(r"mp_rank_(\d{2,6})(?:_(\d{3,6}))?(?:_(\d{3,6}))?", re.ASCII)
STATE_FILE = "model_optim_rng.pt"
SLOTS_FILE = "distrib_optim.pt"


class Place(NamedTuple):
    pp: int
    ep: int
    tp: int


class Grid(NamedTuple):
    """How many ranks there are along each axis."""

    tp: int
    pp: int
    ep: int
    expert_tp: int

    def places(self) -> Iterator[Place]:
        """Experts may be cut among fewer ranks than the rest, and then not every pair of ranks has a folder."""
        for stage in range(self.pp):
            for rank in range(max(self.tp, self.expert_tp * self.ep)):
                yield Place(stage, rank // self.expert_tp % self.ep, rank % self.tp)

    def folder(self, place: Place) -> str:
        later = [f"_{index:03d}" for index, size in ((place.pp, self.pp), (place.ep, self.ep)) if size > 1]
        return f"mp_rank_{place.tp:02d}{''.join(later)}"


def find_grid(
    storage: Storage, folders: Sequence[str], arguments: Mapping[str, Any], has_experts: bool
) -> tuple[Grid, list[str]]:
    """The grid, and a note if it had to be told from the folders' names.

    Raises:
        DamagedError: If a folder is missing, or has no place in the grid.
    """
    notes = []
    if "tensor_model_parallel_size" in arguments:
        tp = arguments["tensor_model_parallel_size"]
        pp = arguments.get("pipeline_model_parallel_size") or 1
        ep = arguments.get("expert_model_parallel_size") or 1
        grid = Grid(tp, pp, ep, arguments.get("expert_tensor_parallel_size") or tp)
    else:
        grid = _grid_of_names(storage, folders, has_experts)
        notes.append(
            f"{storage.location} has no args, so its folders are taken to be all of tp={grid.tp}, pp={grid.pp} and "
            f"ep={grid.ep}; the loss of the last rank's would not be noticed"
        )
    if min(grid) < 1 or grid.expert_tp > grid.tp:
        raise UnsupportedFormatError(f"{storage.location} was saved with {grid}, which its folders cannot tell apart")

    sizes = f"it was saved with tp={grid.tp}, pp={grid.pp} and ep={grid.ep}"
    unexpected = set(folders)
    for name in map(grid.folder, grid.places()):
        if name not in unexpected:
            raise DamagedError(f"{storage.path(name)} is missing: {sizes}. Copy that folder again")
        unexpected.remove(name)
    if unexpected:
        raise DamagedError(f"{storage.path(min(unexpected))} is from another save, since {sizes}; move it out")
    return grid, notes


def _grid_of_names(storage: Storage, folders: Sequence[str], has_experts: bool) -> Grid:
    ranks = [[int(number) for number in name.split("_")[2:]] for name in folders]
    tp, *later = (max(along_axis) + 1 for along_axis in zip(*ranks, strict=False))
    if len(later) == 1 and has_experts:
        raise UnsupportedFormatError(
            f"{storage.location} has no args, so whether {folders[-1]} is a pipeline stage or a group of experts "
            "cannot be told; load it in Megatron, and save it again"
        )
    pp, ep = [*(max(size, 2) for size in later), 1, 1][:2]  # an axis of one rank is not in the names
    return Grid(tp, pp, ep, tp)
