"""What the files of the Cosmos scheme are called."""

import re
from dataclasses import astuple, dataclass

from hyperpar.errors import InvalidValueError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.platform import Platform

TRAINER_KEY = "trainer"
AXES = ("mp", "pp", "ep")

_FILE_NAME = re.compile(
    r"iter_(?P<iteration>\d{9,19})"
    r"(?:_(?P<key>[A-Za-z]\w*?)(?:_mp_(?P<mp>\d{1,9}))?(?:_pp_(?P<pp>\d{1,9}))?(?:_ep_(?P<ep>\d{1,9}))?)?\.pt",
    re.ASCII,
)
_USUAL_GROUPS = {
    "mp": ("tp", "tensor_parallel", "model_parallel"),
    "pp": ("pp", "pipeline_parallel"),
    "ep": ("ep", "expert_parallel"),
}
_REPLICA_GROUPS = ("dp", "data_parallel", "dp_replicate", "dp_shard", "fsdp", "cp", "context_parallel")


@dataclass(frozen=True)
class CosmosFile:
    """One file of a Cosmos run. `str` gives its name.

    Args:
        iteration: The step.
        key: The entry of the state that the file holds.
        mp: The rank in the model-parallel group; None if there is no such group.
        pp: Likewise for the pipeline group.
        ep: Likewise for the expert group.

    Raises:
        InvalidValueError: If the name would not read back as the same file.

    Examples:
        >>> str(CosmosFile(100, "model", mp=1))
        'iter_000000100_model_mp_1.pt'
    """

    iteration: int
    key: str = TRAINER_KEY
    mp: int | None = None
    pp: int | None = None
    ep: int | None = None

    def __post_init__(self) -> None:
        if _fields(str(self)) != astuple(self):
            raise InvalidValueError(
                f"{self!r} has no name that reads back the same; expected numbers of 0 or more, a key of letters, "
                "digits and underscores that does not end like a postfix, and no ranks for the trainer"
            )

    @staticmethod
    def parse(name: str) -> "CosmosFile | None":
        """Reads a file's name.

        Args:
            name: The name, without a folder.

        Returns:
            The file, or None unless some file would be called exactly that.
        """
        fields = _fields(name)
        if fields is None:
            return None
        iteration, key, *_ = fields
        file = CosmosFile(iteration) if key == TRAINER_KEY else CosmosFile(*fields)
        return file if str(file) == name else None

    def __str__(self) -> str:
        suffix = "" if self.key == TRAINER_KEY else f"_{key_with_ranks(self)}"
        return f"iter_{self.iteration!s:0>9}{suffix}.pt"


def key_with_ranks(file: CosmosFile) -> str:
    """What tells a file from the others of its iteration, such as `model_mp_1`."""
    ranks = {axis: getattr(file, axis) for axis in AXES}
    return file.key + "".join(f"_{axis}_{rank}" for axis, rank in ranks.items() if rank is not None)


class CosmosNaming:
    """Which file holds this rank's part of each key, and whether this rank writes it.

    Once any of `mp`, `pp` and `ep` is given, all groups that are none of the three count as replicas.

    Args:
        platform: The job's platform.
        config: The job's process-group tree. By default, all ranks are replicas.
        mp: The name of the tree's model-parallel group, if it is not a usual one such as `tp`.
        pp: Likewise for the pipeline group.
        ep: Likewise for the expert group.

    Raises:
        InvalidValueError: If a group's name does not tell whether it splits the model.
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
        given = {"mp": mp, "pp": pp, "ep": ep}
        groups = {}
        for axis in AXES:
            name = given[axis] or _usual_group(tree, axis)
            if name is not None:
                groups[axis] = name

        splitting = {leaf for name in groups.values() for leaf in tree.leaves_of(name)}
        sizes = tree.mesh_axes()
        replicating = [leaf for leaf in tree.leaf_groups() if leaf not in splitting and sizes[leaf] > 1]
        if not any(given.values()):
            _check_known_to_replicate(tree, replicating)

        self._rank = platform.get_rank()
        coordinates = tree.coordinates(self._rank)
        self._ranks = {axis: coordinates[name] for axis, name in groups.items() if tree.get_node(name).size != 1}
        self._is_first_replica = not any(coordinates[leaf] for leaf in replicating)

    def file(self, iteration: int, key: str) -> CosmosFile:
        """Finds the file that holds this rank's part of a key.

        Args:
            iteration: The step.
            key: An entry of the state, such as `model`.

        Returns:
            The file.
        """
        return CosmosFile(iteration) if key == TRAINER_KEY else CosmosFile(iteration, key, **self._ranks)

    def writes(self, key: str) -> bool:
        """Says who writes a file that several ranks share.

        Args:
            key: An entry of the state.

        Returns:
            Whether this rank is the one that writes its file of that key.
        """
        return self._rank == 0 if key == TRAINER_KEY else self._is_first_replica


def _usual_group(tree: ProcessGroupConfig, axis: str) -> str | None:
    return next((name for name in _USUAL_GROUPS[axis] if name in tree.group_names()), None)


def _check_known_to_replicate(tree: ProcessGroupConfig, groups: list[str]) -> None:
    known = {leaf for name in _REPLICA_GROUPS if name in tree.group_names() for leaf in tree.leaves_of(name)}
    for group in groups:
        if group not in known:
            raise InvalidValueError(
                f"cannot tell whether the group {group!r} splits the model or replicates it; name the groups that "
                f"split it with mp=, pp= and ep=, or call it one of: {', '.join(_REPLICA_GROUPS)}"
            )


def _fields(name: str) -> tuple[int, str, int | None, int | None, int | None] | None:
    match = _FILE_NAME.fullmatch(name)
    if match is None:
        return None
    mp, pp, ep = (None if match[axis] is None else int(match[axis]) for axis in AXES)
    return int(match["iteration"]), match["key"] or TRAINER_KEY, mp, pp, ep
