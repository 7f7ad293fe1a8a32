"""A strategy file, which says how MindSpore's auto-parallel compiler has split each parameter over the ranks.

It is JSON, or the protobuf `ParallelStrategyMap{current_stage=1, parallel_strategy_item=2, parallel_layout_item=3}`.
One file describes one pipeline stage, unless it was merged, and then each name starts with `<stage>-`.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import Annotated

import msgspec

from hyperpar.errors import DamagedError
from hyperpar.formats.files import decode_json

_WITH_STAGE = re.compile(r"(\d{1,6})-(.+)", re.ASCII | re.DOTALL)
_MAX_DEVICES = 1 << 20
_VARINT = 0
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MORE = 0x80  # set in every byte of a number but its last

_Field = int | memoryview


class Layout(msgspec.Struct, frozen=True):
    """One parameter's split. The names are those of the JSON."""

    dev_matrix: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]
    tensor_map: tuple[int | tuple[int, ...], ...] = ()
    """For each dim, the axes of the device matrix that split it, counted from the right; or -1."""
    param_split_shape: tuple[int, ...] = ()
    field: int = 0
    opt_weight_shard_step: int = 0
    opt_weight_shard_size: int = 0
    """The number of replicas that divide their slice's rows among them; -1 for all."""


Strategy = dict[int, dict[str, Layout]]
"""For each pipeline stage, its parameters' layouts."""


class _Operator(msgspec.Struct):
    stage: int = 0


class _JsonFile(msgspec.Struct):
    parallel_layout_item: dict[str, Layout] = {}
    parallel_strategy_item: dict[str, _Operator] = {}
    current_stage: int = 0


def parse_strategy(data: bytes, path: str) -> Strategy:
    if path.endswith(".json"):
        file = decode_json(data.removeprefix(b"\xef\xbb\xbf"), _JsonFile, path)
    else:
        try:
            file = _parse_protobuf(memoryview(data))
        except (ValueError, LookupError, msgspec.ValidationError) as error:
            raise DamagedError(f"{path} is damaged: it is no whole strategy file ({error}); copy it again") from None

    # MindSpore's own merge goes by the first operator's stage.
    own_stage = next((operator.stage for operator in file.parallel_strategy_item.values()), file.current_stage)
    strategy: Strategy = {}
    for name, layout in file.parallel_layout_item.items():
        if prod(layout.dev_matrix[:64]) > _MAX_DEVICES or len(layout.dev_matrix) > 64:
            raise DamagedError(f"{path} is damaged: {name!r} is on more than {_MAX_DEVICES} devices; copy it again")
        merged = _WITH_STAGE.fullmatch(name)
        stage, parameter = (own_stage, name) if merged is None else (int(merged[1]), merged[2])
        strategy.setdefault(stage, {})[parameter] = layout
    return strategy


def _parse_protobuf(data: memoryview) -> _JsonFile:
    fields = _message(data)
    operators = {}
    for operator in fields.get(2, [])[:1]:
        stage = _number(_message(_message(operator)[2][0]), 1)
        operators[""] = _Operator(stage)
    layouts = {}
    for item in map(_message, fields.get(3, [])):
        if 1 not in item or 2 not in item:
            raise ValueError("a layout has no name")
        layouts[bytes(_content(item[1][0])).decode()] = _layout(_message(item[2][0]))
    return _JsonFile(layouts, operators, _number(fields, 1))


def _layout(fields: dict[int, list[_Field]]) -> Layout:
    dev_matrix, tensor_maps, split_shapes = ([_dims(item) for item in fields.get(key, [])] for key in (1, 2, 3))
    # A dim that several axes split makes it one map for each dim.
    tensor_map = tensor_maps[0] if len(tensor_maps) == 1 else [dims for dims in tensor_maps if dims]
    layout = {
        "dev_matrix": dev_matrix[0],
        "tensor_map": tensor_map,
        "param_split_shape": split_shapes[0] if split_shapes else (),
        "field": _number(fields, 5),
        "opt_weight_shard_step": _number(fields, 6),
        "opt_weight_shard_size": _number(fields, 7),
    }
    return msgspec.convert(layout, Layout)


def _dims(message: _Field) -> list[int]:
    """The repeated number that is a message's only field. It may be packed."""
    dims = []
    for item in _message(message).get(1, []):
        dims += [item] if isinstance(item, int) else list(_packed(item))
    return dims


def _packed(data: memoryview) -> Iterator[int]:
    offset = 0
    while offset < len(data):
        number, offset = _varint(data, offset)
        yield number


def _number(fields: dict[int, list[_Field]], key: int) -> int:
    number = fields.get(key, [0])[-1]
    if not isinstance(number, int):
        raise ValueError("expected a number")
    return number


def _content(field: _Field) -> memoryview:
    if isinstance(field, int):
        raise ValueError("expected a message")
    return field


def _message(field: _Field) -> dict[int, list[_Field]]:
    """A message's fields by their numbers."""
    data = _content(field)
    fields: dict[int, list[_Field]] = {}
    offset = 0
    while offset < len(data):
        key, offset = _varint(data, offset)
        number, wire_type = divmod(key, 8)
        value: _Field
        if wire_type == _VARINT:
            value, offset = _varint(data, offset)
        else:
            length, offset = (
                _varint(data, offset) if wire_type == _DELIMITED else (_FIXED_BYTES.get(wire_type, -1), offset)
            )
            if not 0 <= length <= len(data) - offset:
                raise ValueError("a field runs past its end")
            value = data[offset : offset + length]
            offset += length
        fields.setdefault(number, []).append(value)
    return fields


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    """A signed number, and the offset after it."""
    number = 0
    for count in range(10):
        byte = data[offset + count]
        number |= (byte % _MORE) << (7 * count)
        if byte < _MORE:
            return (number - 2**64 if number >= 2**63 else number), offset + count + 1
    raise ValueError("a number is endless")
