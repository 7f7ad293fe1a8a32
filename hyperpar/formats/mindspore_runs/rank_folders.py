"""A directory with a folder for each rank: `rank_0/net-2_6.ckpt`, `rank_1/net-2_6.ckpt`, and so on."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore_runs.file_names import GRAPH_SUFFIX, StepFile, is_step_file, step_files
from hyperpar.formats.mindspore_runs.flat import Flat, files_of_tensors, open_flat
from hyperpar.formats.mindspore_runs.joining import join_ranks, stage_size
from hyperpar.formats.mindspore_runs.progress import Progress, progress_of
from hyperpar.formats.mindspore_runs.strategy_files import FoundStrategy, find_strategy, is_named_strategy
from hyperpar.formats.mindspore_runs.views import show
from hyperpar.formats.reader import Reader
from hyperpar.formats.unread import unread_entries
from hyperpar.storage import Storage
from hyperpar.storage.threads import map_concurrently

_NO_STATE = (GRAPH_SUFFIX, "meta.json", ".tmp")


class RankFolders:
    """Takes the directory, and the name of each rank's folder in it."""

    def __init__(self, storage: Storage, folders: Mapping[int, str]) -> None:
        self.storage = storage
        self.files = Files(storage)
        self._folders = folders
        listings = (
            map_concurrently(self._list, list(folders.values()))
            if storage.remote
            else map(self._list, folders.values())
        )
        self._listings = dict(zip(folders, listings, strict=True))
        self.steps = {rank: step_files(names) for rank, names in self._listings.items()}

    def path(self, rank: int, name: str) -> str:
        return f"{self._folders.get(rank, f'rank_{rank}')}/{name}"

    def tensor_files(self, rank: int) -> list[str]:
        return [name for name in files_of_tensors(self._listings.get(rank, ())) if not is_named_strategy(name)]

    @cached_property
    def strategy(self) -> FoundStrategy | None:
        named = [(rank, name) for rank, names in self._listings.items() for name in names if is_named_strategy(name)]
        return find_strategy(self.storage, [self.path(*own) for own in named if own[1].endswith((".ckpt", ".json"))])

    def open_step(self, file: StepFile, siblings: Sequence[StepFile], notes: Sequence[str]) -> Reader:
        """Opens the step of which one rank has this file."""
        names = {}
        for rank, steps in self.steps.items():
            for own in steps:
                if own.position == file.position:
                    names[rank] = own.name
        return self._open(names, lambda flat: progress_of(flat, file, siblings), notes)

    def open_only_files(self) -> Reader:
        """For folders that have one file each under any name, as `transform_checkpoints` leaves them."""
        names = {}
        for rank in self._folders:
            own = self.tensor_files(rank)
            if len(own) > 1:
                raise UnsupportedFormatError(
                    f"{self.storage.path(self._folders[rank])} has several files ({', '.join(own[:3])}), whose names "
                    "do not give their steps; expected names such as net-2_6.ckpt, or one file in each rank's folder"
                )
            if own:
                names[rank] = own[0]
        return self._open(names, progress_of, ())

    def _list(self, folder: str) -> list[str]:
        child = self.storage.child(folder)
        return child.names() if child.remote or child.kind() == "directory" else []

    def _open(
        self, names: Mapping[int, str], find_progress: Callable[[Flat], Progress], notes: Sequence[str]
    ) -> Reader:
        strategy = self.strategy
        world_size = self._world_size(names)
        for rank in range(world_size):
            if rank not in names:
                example = next(iter(names.values())).replace(f"rank_{min(names)}", f"rank_{rank}")
                raise DamagedError(
                    f"{self.storage.path(self.path(rank, example))} is missing, so only some of the {world_size} ranks "
                    "finished this save. Copy the file here if it is on another machine"
                )
        ranks = {rank: open_flat(self.files, self.path(rank, names[rank])) for rank in range(world_size)}
        flat = join_ranks(self.storage.location, ranks, None if strategy is None else strategy.stages)
        return show(flat, find_progress(flat), [*notes, *self._notes(world_size)], self._unread(names))

    def _world_size(self, names: Mapping[int, str]) -> int:
        if self.strategy is None:
            return max(self._folders) + 1
        stages = self.strategy.stages
        size = stage_size(stages)
        for stage in range(max(*stages, max(names) // size) + 1):
            if stage not in stages:
                raise UnsupportedFormatError(
                    f"{self.storage.location} has files for ranks up to {max(names)}, but {self.strategy.paths[0]} is "
                    f"for stages of {size} ranks, and no strategy there describes stage {stage}. Put the strategy of "
                    "every pipeline stage of this run in the directory that has the rank_N folders"
                )
        return size * len(stages)

    def _notes(self, world_size: int) -> list[str]:
        if self.strategy is not None and self.strategy.is_outside:
            return [f"the ranks' slices are placed by {self.strategy.paths[0]}, which lies beside the directory"]
        if self.strategy is None and world_size == 1:
            return [
                f"{self._folders[0]} is the only rank's folder; if the run had more ranks, this is one rank's slice"
            ]
        return []

    def _unread(self, names: Mapping[int, str]) -> list[str]:
        """The folders' other steps are no part of this one, and neither are hyperpar's."""
        strategy_paths = set(self.strategy.paths if self.strategy else ())
        own_files = [name for name in files_of_tensors(self.storage.names()) if not is_named_strategy(name)]
        unread = [name for name in own_files if self.storage.path(name) not in strategy_paths]
        for rank, listing in self._listings.items():
            others = [name for name in listing if not (is_step_file(name) or is_named_strategy(name))]
            others = [name for name in others if not name.endswith(_NO_STATE)]
            unread += unread_entries(others, [names.get(rank, "")], self._folders[rank])
        return unread
