"""The files in the directory of one checkpoint, which DeepSpeed calls a tag."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.step_names import read_pointer
from hyperpar.state.names import some_names
from hyperpar.storage import Storage

MODEL_SUFFIX = "model_states.pt"
OPTIMIZER_SUFFIX = "optim_states.pt"
UNIVERSAL_FOLDER = "zero"
POINTER = "latest"
UNIVERSAL_POINTER = "latest_universal"
POINTERS = (POINTER, UNIVERSAL_POINTER)
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
"""DeepSpeed copies these beside its checkpoints."""

_RANK_FILE = re.compile(
    r"(?P<precision>bf16_|fp16_)?(zero_pp_rank_(?P<rank>\d{1,9})_?)?mp_rank_(?P<model_rank>\d{1,9})_?"
    r"(?P<suffix>model_states\.pt|optim_states\.pt)",
    re.ASCII,
)
_LAYER_FILE = re.compile(r"layer_\d+(-\w+)*-model_states\.pt")
_EXPERT_FILE = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt|expp_rank_\d+_mp_rank_\w+_states\.pt")
_MAX_RANKS = 1 << 20


class RankFile(NamedTuple):
    name: str
    rank: int | None
    """The data-parallel rank. It is None for the one model file of stages 0 to 2."""
    model_rank: int
    """The tensor-parallel rank, or the pipeline's stage."""
    precision: str


class TagFiles:
    """Sorts a directory's files by their names, and parses them.

    Attributes:
        read: The entries that have been accounted for so far.
        has_checksums: Whether all the files that were parsed have CRCs.
    """

    def __init__(self, storage: Storage, names: Sequence[str]) -> None:
        self.files = Files(storage)
        self.storage = storage
        self.names = names
        self.model_files = _rank_files(names, MODEL_SUFFIX)
        self.optimizer_files = _rank_files(names, OPTIMIZER_SUFFIX)
        self.read = {*SCRIPTS, UNIVERSAL_POINTER}
        self.has_checksums = True

    @classmethod
    def within(cls, storage: Storage, name: str) -> "TagFiles":
        """An entry of a run's directory. If that is no directory, the result has no files."""
        child = storage.child(name)
        return cls(child, child.names() if child.kind() == "directory" else [])

    @property
    def is_universal(self) -> bool:
        return UNIVERSAL_FOLDER in self.names and not self.optimizer_files

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.model_files or self.optimizer_files) or self.has_layer_files or self.has_expert_files

    @property
    def has_layer_files(self) -> bool:
        return any(map(is_layer_file, self.names))

    @property
    def has_expert_files(self) -> bool:
        return any(map(is_expert_file, self.names))

    def parse(self, name: str) -> Any:
        """What a file holds, with a `FileArray` for each tensor."""
        saved = saved_file(self.files, name)
        self.read.add(name)
        self.has_checksums &= saved.has_checksums
        return saved.value

    def of_all_ranks(self, found: Sequence[RankFile], rank_count: Any) -> list[str]:
        """The name of each rank's file, in order. Later files are left over from an earlier save under the same tag.

        Raises:
            DamagedError: If a rank has none.
        """
        if type(rank_count) is not int or not 0 < rank_count <= _MAX_RANKS:
            raise ValueError(f"expected a number of ranks from 1 to {_MAX_RANKS}, found {rank_count!r:.40}")
        names = {file.rank: file.name for file in found}
        lacking = [rank for rank in range(rank_count) if rank not in names]
        if lacking:
            like = found[0].name
            missing = [re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", like) for rank in lacking]
            raise self.missing_error(missing, f"It was saved by {rank_count} ranks, and each holds a slice. ")
        return [names[rank] for rank in range(rank_count)]

    def missing_error(self, names: Sequence[str], reason: str = "") -> DamagedError:
        return DamagedError(
            f"{self.storage.location} lacks {some_names(names)}. {reason}"
            "If the nodes saved to their own disks, copy all their files here; otherwise use another checkpoint"
        )


def pointed_at(storage: Storage, names: Sequence[str], pointer: str) -> str | None:
    """The tag that one of the `POINTERS` names, if the directory has that file and it names something inside."""
    if pointer not in names or storage.child(pointer).kind() != "file":
        return None
    tag = (read_pointer(storage, pointer) or "").removeprefix("./").rstrip("/")
    is_inside = tag.isprintable() and {"", ".", ".."}.isdisjoint(tag.split("/"))
    return tag if is_inside else None


def is_layer_file(name: str) -> bool:
    return _LAYER_FILE.fullmatch(name) is not None


def is_expert_file(name: str) -> bool:
    return _EXPERT_FILE.fullmatch(name) is not None


def _rank_files(names: Iterable[str], suffix: str) -> list[RankFile]:
    found = []
    for name in names:
        match = _RANK_FILE.fullmatch(name)
        if match is not None and match["suffix"] == suffix:
            rank = None if match["rank"] is None else int(match["rank"])
            found.append(RankFile(name, rank, int(match["model_rank"]), match["precision"] or ""))
    return sorted(found, key=lambda file: (file.rank or 0, file.model_rank))
