"""What checkpoints are called: hyperpar's step directories, and the files of the Cosmos scheme."""

import re
from dataclasses import dataclass

from hyperpar.errors import InvalidValueError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.platform import Platform

__all__ = ["LATEST_POINTER", "CosmosFile", "CosmosNaming", "parse_step_name", "step_name"]

LATEST_POINTER = "latest_checkpoint.txt"
TRAINER_KEY = "trainer"

_STEP = re.compile(r"step_(\d{9,19})", re.ASCII)
_KEY = re.compile(r"[A-Za-z]\w*", re.ASCII)
_COSMOS = re.compile(
    rf"iter_(\d{{9,19}})(?:_({_KEY.pattern}?)(?:_mp_(\d{{1,9}}))?(?:_pp_(\d{{1,9}}))?(?:_ep_(\d{{1,9}}))?)?\.pt",
    re.ASCII,
)
_USUAL_GROUPS = {
    "mp": ("tp", "tensor_parallel", "model_parallel"),
    "pp": ("pp", "pipeline_parallel"),
    "ep": ("ep", "expert_parallel"),
}
_REPLICA_GROUPS = ("dp", "data_parallel", "dp_replicate", "dp_shard", "fsdp", "cp", "context_parallel")


def step_name(step: int) -> str:
    return f"step_{step:09d}"


def parse_step_name(name: str) -> int | None:
    """None unless `step_name` would give exactly this name."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and step_name(int(match[1])) == name else None


@dataclass(frozen=True)
class CosmosFile:
    """One file, such as `iter_000000100_model_mp_1.pt`. `str` gives its name."""

    iteration: int
    key: str = TRAINER_KEY
    mp: int | None = None
    """The rank in the model-parallel group; None if there is no such group. Likewise for pipelines and experts."""
    pp: int | None = None
    ep: int | None = None

    def __post_init__(self) -> None:
        if _fields(str(self)) != (self.iteration, self.key, self.mp, self.pp, self.ep):
            raise InvalidValueError(
                f"{self!r} has no name that reads back the same; expected numbers of 0 or more, a key of letters, "
                "digits and underscores that does not end like a postfix, and no ranks for the trainer"
            )

    @staticmethod
    def parse(name: str) -> "CosmosFile | None":
        """None unless `name`, which has no folder, is exactly what some file would be called."""
        fields = _fields(name)
        if fields is None or (fields[1] == TRAINER_KEY and name != str(CosmosFile(fields[0]))):
            return None
        return file if str(file := CosmosFile(*fields)) == name else None

    def __str__(self) -> str:
        ranks = {"mp": self.mp, "pp": self.pp, "ep": self.ep}
        postfix = "".join(f"_{axis}_{rank}" for axis, rank in ranks.items() if rank is not None)
        return f"iter_{self.iteration!s:0>9}{'' if self.key == TRAINER_KEY else f'_{self.key}{postfix}'}.pt"


class CosmosNaming:
    """Which file holds this rank's part of each key, and whether this rank writes it.

    `mp`, `pp` and `ep` name the tree's model-parallel, pipeline and expert groups, where it does not use the usual
    names. Once one is given, all groups that are none of the three count as replicas.
    """

    def __init__(
        self,
        platform: Platform,
        config: ProcessGroupConfig | None = None,
        *,
        mp: str | None = None,
        pp: str | None = None,
        ep: str | None = None,
    ) -> None:
        tree = (config or ProcessGroupConfig.flat(dp=-1)).resolve(platform.get_world_size())
        self._rank, named = platform.get_rank(), {"mp": mp, "pp": pp, "ep": ep}
        groups = {
            axis: name
            for axis, usual in _USUAL_GROUPS.items()
            if (name := named[axis] or next((name for name in usual if name in tree.group_names()), None))
        }
        sizes, coordinates = tree.mesh_axes(), tree.coordinates(self._rank)
        split = {leaf for name in groups.values() for leaf in tree.leaves_of(name)}
        replicas = [leaf for leaf in tree.leaf_groups() if leaf not in split and sizes[leaf] > 1]
        known = {leaf for name in _REPLICA_GROUPS if name in tree.group_names() for leaf in tree.leaves_of(name)}
        if not any(named.values()) and (unknown := [leaf for leaf in replicas if leaf not in known]):
            raise InvalidValueError(
                f"cannot tell whether the group {unknown[0]!r} splits the model or replicates it; name the groups that "
                f"split it with mp=, pp= and ep=, or call it one of: {', '.join(_REPLICA_GROUPS)}"
            )
        self._ranks = {axis: coordinates[name] for axis, name in groups.items() if tree.get_node(name).size != 1}
        self._is_first_replica = not any(coordinates[leaf] for leaf in replicas)

    def file(self, iteration: int, key: str) -> CosmosFile:
        return CosmosFile(iteration) if key == TRAINER_KEY else CosmosFile(iteration, key, **self._ranks)

    def writes(self, key: str) -> bool:
        return self._rank == 0 if key == TRAINER_KEY else self._is_first_replica


def _fields(name: str) -> tuple[int, str, int | None, int | None, int | None] | None:
    if (match := _COSMOS.fullmatch(name)) is None:
        return None
    mp, pp, ep = (None if rank is None else int(rank) for rank in match.groups()[2:])
    return int(match[1]), match[2] or TRAINER_KEY, mp, pp, ep
