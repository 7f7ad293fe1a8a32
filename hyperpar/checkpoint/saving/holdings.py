"""What a rank tells the others about its tensors.

Ranks of one pipeline stage have the same `Structure`, so it travels once. Only the boxes are a rank's own, and tensors
that are cut alike share them, so a rank sends a handful of boxes however many tensors it has.
"""

from collections.abc import Hashable, Mapping

import msgspec

from hyperpar.layout import Box, Shape
from hyperpar.platform import TensorView


class Structure(msgspec.Struct, array_like=True):
    names: list[str]
    dtypes: list[str]
    cuts: list[int]
    """For each tensor, an index into `shapes` and into the rank's boxes."""
    shapes: list[Shape]
    ties: dict[str, str]


_STRUCTURE = msgspec.msgpack.Decoder(Structure)
_BOXES = msgspec.msgpack.Decoder(list[tuple[Box, ...]])
decode_structure, decode_boxes = _STRUCTURE.decode, _BOXES.decode


def describe_holdings(tensors: Mapping[str, TensorView]) -> tuple[bytes, bytes]:
    """The encoded structure, and the encoded boxes."""
    distinct: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    cuts = [distinct.setdefault((view.shape, view.boxes), len(distinct)) for view in tensors.values()]
    structure = Structure(
        names=list(tensors),
        dtypes=[view.dtype for view in tensors.values()],
        cuts=cuts,
        shapes=[tuple(shape) for shape, _ in distinct],
        ties=find_ties(tensors),
    )
    return msgspec.msgpack.encode(structure), msgspec.msgpack.encode([boxes for _, boxes in distinct])


def find_ties(tensors: Mapping[str, TensorView]) -> dict[str, str]:
    """Alias -> the first name of the same tensor."""
    first_names: dict[Hashable, str] = {}
    ties = {}
    for name, view in tensors.items():
        if view.identity is not None:
            first = first_names.setdefault((view.identity, view.shape, view.dtype, view.boxes), name)
            if first != name:
                ties[name] = first
    return ties
