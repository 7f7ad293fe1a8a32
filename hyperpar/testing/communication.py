"""Checks of a platform's ranks, gathers and groups."""

import random
from collections.abc import Callable
from typing import Any

from hyperpar.groups import ProcessGroupConfig, ProcessGroupNode
from hyperpar.platform import Group, Platform
from hyperpar.platform.launchers import detect_launch
from hyperpar.testing.expect import expect_equal, expect_error

_LARGE_BYTES = (1 << 20) + 1
_MESSAGE_LENGTHS: dict[str, Callable[[int], int]] = {
    "equal": lambda rank: 5,
    "empty": lambda rank: 0,
    "unequal": lambda rank: 301 * rank,
    "large": lambda rank: 3 if rank % 2 else _LARGE_BYTES,
}


def check_membership(platform: Platform) -> None:
    rank, size = platform.get_rank(), platform.get_world_size()
    expect_equal("the types of the rank and world size", (type(rank), type(size)), (int, int))
    if not 0 <= rank < size:
        raise AssertionError(f"expected a rank from 0 to {size - 1}, found {rank}")
    launch = detect_launch()
    if launch.world_size > 1:
        expect_equal("the rank and world size that the launcher gave", (rank, size), (launch.rank, launch.world_size))
    if size > 1:
        expect_equal("membership()", platform.membership(), (rank, size))
    devices = platform.devices()
    if not devices or not all(isinstance(device, str) for device in devices):
        raise AssertionError(f"devices(): expected one or more descriptions, found {devices!r}")


def check_byte_gather(platform: Platform, group: Group | None = None) -> None:
    members = _members(platform, group)
    if len(members) == 1:  # the protocol never asks a lone member to gather
        return
    for kind, length in _MESSAGE_LENGTHS.items():
        # The trailing zeros tell a backend that strips its padding from one that knows the lengths.
        messages = {
            rank: random.Random(rank).randbytes(length(rank))[2:].ljust(length(rank), b"\0") for rank in members
        }
        gathered = platform.all_gather_bytes(messages[platform.get_rank()], group)
        expect_equal(f"{kind} messages from ranks {members}", gathered, list(messages.values()))


def check_object_gather(platform: Platform, group: Group | None = None) -> None:
    def value(rank: int) -> Any:
        return {"rank": rank, 1: (None, b"\xff", 2**100), "text": "é" * rank}

    gathered = platform.all_gather_object(value(platform.get_rank()), group)
    expect_equal("gathered objects", gathered, [value(rank) for rank in _members(platform, group)])
    platform.barrier(group)


def check_groups(platform: Platform) -> None:
    rank, size = platform.get_rank(), platform.get_world_size()
    whole = platform.build_groups(_tree(everything=None))
    # A tree may count devices rather than processes. The `local` axis then spans one process's devices.
    local = (whole.config.get_node("world").size or 0) // size
    if local < 1:
        raise AssertionError(f"expected the open size to be inferred from a world of {size}")
    inner = 2 if size % 2 == 0 else 1
    groups = platform.build_groups(_tree(local=local, inner=inner, outer=None))
    expect_equal("the inferred size", groups.config.get_node("outer").size, size // inner)
    first = rank - rank % inner
    expected = {
        "world": range(size),
        "local": range(rank, rank + 1),
        "inner": range(first, first + inner),
        "outer": range(rank % inner, size, inner),
    }
    for name, ranks in expected.items():
        group = groups[name]
        expect_equal(f"the ranks of group {name!r} (the first child varies fastest)", group.ranks, tuple(ranks))
        place = (platform.get_rank(group), platform.get_world_size(group))
        expect_equal(f"the rank and size in group {name!r}", place, (ranks.index(rank), len(ranks)))
        check_byte_gather(platform, group)
        check_object_gather(platform, group)
    expect_error("an unknown group", lambda: groups["absent"], mentions="absent")
    expect_error("a tree larger than the job", lambda: platform.build_groups(_tree(everything=local * size + 1)))


def _members(platform: Platform, group: Group | None) -> tuple[int, ...]:
    return tuple(range(platform.get_world_size())) if group is None else group.ranks


def _tree(**leaves: int | None) -> ProcessGroupConfig:
    config = ProcessGroupConfig(ProcessGroupNode("world"))
    for name, size in leaves.items():
        config.add_node(ProcessGroupNode(name, size), "world")
    return config
