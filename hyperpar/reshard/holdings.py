"""What a rank tells the others about its tensors.

A *sharding* here is a global shape together with the boxes that one rank holds of it. Most tensors share theirs with
many others, so a rank sends a handful of boxes however many tensors it has. Everything else is the same on all ranks of
a pipeline stage, and travels once.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from hyperpar.layout import Box, Shape
from hyperpar.platform import TensorView
from hyperpar.reshard.ties import find_ties


class Inventory(msgspec.Struct, frozen=True, array_like=True):
    """The part of a rank's holdings that other ranks are likely to have too."""

    names: list[str]
    dtypes: list[str]
    shardings: list[int]
    """For each tensor, the number of its sharding."""
    shapes: list[Shape]
    """For each sharding."""
    ties: dict[str, str]


class Holdings(NamedTuple):
    """Encoded, as they are sent."""

    inventory: bytes
    shards: bytes
    """This rank's boxes, for each sharding."""


decode_inventory = msgspec.msgpack.Decoder(Inventory).decode
decode_shards = msgspec.msgpack.Decoder(list[tuple[Box, ...]]).decode


def describe_holdings(tensors: Mapping[str, TensorView]) -> Holdings:
    numbers: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    shardings = [numbers.setdefault((view.shape, view.boxes), len(numbers)) for view in tensors.values()]
    inventory = Inventory(
        names=list(tensors),
        dtypes=[view.dtype for view in tensors.values()],
        shardings=shardings,
        shapes=[tuple(shape) for shape, _ in numbers],
        ties=find_ties(tensors),
    )
    shards = [boxes for _, boxes in numbers]
    return Holdings(msgspec.msgpack.encode(inventory), msgspec.msgpack.encode(shards))
