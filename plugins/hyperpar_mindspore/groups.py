"""MindSpore's communication groups, and the byte gather on them. Only a group's members take part in either."""

import hashlib
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import communication
from mindspore.mint import distributed

from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError, name_ranks
from hyperpar.platform import Group, gather_padded

# MindSpore's groups last as long as the process, since it cannot start its communication a second time.
_names_by_ranks: dict[tuple[int, ...], str] = {}


def native_group(ranks: tuple[int, ...]) -> str:
    """The name of a group of these ranks, which is created if need be. Every one of them must call it."""
    if len(ranks) == communication.get_group_size():
        return str(communication.GlobalComm.WORLD_COMM_GROUP)
    if ranks not in _names_by_ranks:
        # A name made from the members lets equal groups share a communicator, and keeps different ones apart.
        digest = hashlib.sha256(repr(ranks).encode()).hexdigest()
        name = f"hyperpar_{digest[:24]}"
        communication.create_group(name, list(ranks))
        _names_by_ranks[ranks] = name
    return _names_by_ranks[ranks]


def all_gather_bytes(data: bytes, group: Group | None) -> list[bytes]:
    """Exchanges bytes among the members of a group. The communication must be running.

    Args:
        data: This rank's bytes.
        group: The group, or None for the whole job.

    Returns:
        Every member's bytes, in rank order.

    Raises:
        PlatformError: If the group is not one of this job's, or this rank is not in it.
    """
    if group is None:
        return gather_padded(data, partial(_gather_equal, None, communication.get_group_size()))
    _check_group(group)
    name = native_group(tuple(group.ranks)) if group.native is None else group.native
    return gather_padded(data, partial(_gather_equal, name, len(group.ranks)))


def _check_group(group: Group) -> None:
    own_rank = communication.get_rank()
    world_size = communication.get_group_size()
    if own_rank not in group.ranks or not all(0 <= rank < world_size for rank in group.ranks):
        raise PlatformError(
            f"expected a group of this job's {world_size} ranks that includes rank {own_rank}, but "
            f"{group.name!r} has {name_ranks(group.ranks)}; only a group's members may use it"
        )
    if group.native is None:
        return
    try:
        native_ranks = communication.get_process_group_ranks(group.native)
    except (RuntimeError, TypeError, ValueError) as error:
        raise PlatformError(
            f"expected the name of one of MindSpore's groups, found {group.native!r}; "
            "take a group from the mindspore platform's build_groups"
        ) from error
    if list(native_ranks) != list(group.ranks):
        raise PlatformError(
            f"group {group.name!r} lists ranks {list(group.ranks)}, but MindSpore's group {group.native!r} has "
            f"{list(native_ranks)}; list that group's ranks in the whole job"
        )


def _gather_equal(name: str | None, size: int, row: Array) -> Array:
    # On the CPU, only the form that takes a list has a kernel. `Tensor(row)` copies, so the outputs share no memory.
    rows = [ms.Tensor(row) for _ in range(size)]
    distributed.all_gather(rows, ms.Tensor(row), group=name)
    return np.stack([received.asnumpy() for received in rows])
