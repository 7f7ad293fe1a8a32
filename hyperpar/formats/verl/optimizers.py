"""verl saves `optimizer.state_dict()`, which numbers the parameters. This finds their names.

The optimizer was given `model.parameters()`, so the numbers follow the model's order. What each stands for varies:

- FSDP2 has one DTensor for each parameter.
- FSDP1 lays the parameters of each wrapped module end to end, and cuts that into equal parts.
- FSDP1 with `use_orig_params` shows each rank the piece of each parameter that falls into its part.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.late_tiles import late_flat_tiles
from hyperpar.formats.pytorch.optimizers import add_records, slot_name
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.small_reads import plain_number
from hyperpar.formats.tiles import ForeignTile, TileTable
from hyperpar.formats.verl.rank_files import SLOTS, RankFiles
from hyperpar.formats.verl.shards import Shard, Spread, is_tensor, spread_of
from hyperpar.formats.verl.weights import Weights
from hyperpar.layout import Box
from hyperpar.metadata import StoredTensor
from hyperpar.state.optimizers.record import STEP

_Slots = dict[tuple[str, str], tuple[StoredTensor, list[ForeignTile]]]
"""By key and parameter."""


class _Match(NamedTuple):
    parameters: Sequence[Sequence[str]]
    """Those that each of the optimizer's numbers stands for."""
    slots: _Slots
    ranks: Sequence[int] = (0,)
    """Those among which one has each parameter's step."""


def add_optimizer(table: TileTable, files: RankFiles, weights: Weights, name: str) -> None:
    """Names the optimizer's state only if that fits the model's parameters in every size."""
    saved = files.parsed(SLOTS, 0).value
    groups = saved["param_groups"]
    # With several groups, the order is no longer the model's.
    match = _match(files, weights, len(groups[0]["params"])) if len(groups) == 1 else None
    if match is not None:
        _add_by_name(table, files, match, name)
    elif not weights.is_fsdp1 and _has_only_dtensors(files, saved["state"]):
        _add_by_position(table, files, name)
    else:
        table.unread.append(
            f"{files.folder}{files.name(SLOTS, 0)}, with the other ranks' (the optimizer's flat arrays do not fit the "
            "model's parameters in their groups or sizes, so what they hold cannot be told)"
        )


def _has_only_dtensors(files: RankFiles, numbers: Iterable[int]) -> bool:
    slots = [value for number in numbers for value in _slots(files, number).values()]
    return all(is_tensor(value) and not isinstance(value, FileArray) for value in slots)


def _add_by_position(table: TileTable, files: RankFiles, name: str) -> None:
    saved = files.parsed(SLOTS, 0).value
    add_subtree(table, f"{name}.param_groups", saved["param_groups"], files.name(SLOTS, 0))
    for number, entries in saved["state"].items():
        for key, value in entries.items():
            if is_tensor(value):
                spread = spread_of(value, f"{key} in {files.path(SLOTS, 0)}")
                tiles = files.tiles(SLOTS, ("state", number, key), spread)
                table.add(f"{name}.state.{number}.{key}", spread.tensor, tiles)
            else:
                table.values[f"{name}.state.{number}.{key}"] = value
    table.notes.append(
        f"{name} does not have the model's parameters in one group, so its state goes by position; "
        "load it into a PyTorch optimizer with the same groups, in the same order"
    )


def _add_by_name(table: TileTable, files: RankFiles, match: _Match, name: str) -> None:
    saved = files.parsed(SLOTS, 0).value
    for (key, parameter), (tensor, tiles) in match.slots.items():
        table.add(slot_name(key, parameter, name), tensor, tiles)
    keys = {key for key, _ in match.slots}
    for number, parameters in enumerate(match.parameters):
        entries = _entries(files, number, match.ranks)
        counts = {key: plain_number(value) for key, value in entries.items() if not _is_slot(key, value)}
        keys.update(counts)
        for key, count in counts.items():
            names = [slot_name(key, parameter, name) for parameter in parameters]
            table.values |= dict.fromkeys(names, int(count) if key == STEP else count)
    settings = {key: plain_number(value) for key, value in saved["param_groups"][0].items()}
    every_parameter = [parameter for parameters in match.parameters for parameter in parameters]
    add_records(table, [settings | {"params": every_parameter}], sorted(keys), name)


def _match(files: RankFiles, weights: Weights, count: int) -> _Match | None:
    for parameters in weights.possible_parameters():
        units = weights.units(parameters)
        slots = None
        if weights.is_fsdp1 and count == len(units):
            slots = _from_flat_parameters(files, weights, units)
            if slots is not None:
                return _Match(units, slots)
        if count == len(parameters):
            slots = (_from_pieces if weights.is_fsdp1 else _from_dtensors)(files, weights, parameters)
        if slots is not None:
            return _Match([[parameter] for parameter in parameters], slots, weights.ranks if weights.is_fsdp1 else [0])
    return None


def _is_slot(key: str, value: Any) -> bool:
    is_number = isinstance(value, int | float | None) or (isinstance(value, FileArray) and not value.shape)
    return key != STEP and not is_number


def _entries(files: RankFiles, number: int, ranks: Sequence[int]) -> Mapping[str, Any]:
    """A parameter's state on the first of the ranks that has any."""
    return next(filter(None, (files.parsed(SLOTS, rank).value["state"].get(number) for rank in ranks)), {})


def _slots(files: RankFiles, number: int, rank: int = 0) -> dict[str, Any]:
    return {key: value for key, value in _entries(files, number, [rank]).items() if _is_slot(key, value)}


def _is_flat(value: Any) -> bool:
    return isinstance(value, FileArray) and len(value.shape) == 1


def _from_dtensors(files: RankFiles, weights: Weights, parameters: Sequence[str]) -> _Slots | None:
    slots: _Slots = {}
    for number, parameter in enumerate(parameters):
        for key, value in _slots(files, number).items():
            spread = spread_of(value, f"{key} in {files.path(SLOTS, 0)}") if is_tensor(value) else None
            if spread is None or not _is_alike(spread, weights.spreads[parameter]):
                return None
            slots[key, parameter] = spread.tensor, files.tiles(SLOTS, ("state", number, key), spread)
    return slots


def _is_alike(slot: Spread, parameter: Spread) -> bool:
    return slot.tensor.shape == parameter.tensor.shape and slot.is_sharded == parameter.is_sharded


def _from_flat_parameters(files: RankFiles, weights: Weights, units: Sequence[Sequence[str]]) -> _Slots | None:
    slots: _Slots = {}
    for number, unit in enumerate(units):
        shapes = [weights.spreads[parameter].tensor.shape for parameter in unit]
        part_length = -(-sum(map(prod, shapes)) // len(weights.ranks))
        for key, value in _slots(files, number).items():
            if not _is_flat(value) or value.shape != (part_length,):
                return None
            start = 0
            for parameter, shape in zip(unit, shapes, strict=True):
                tensor = StoredTensor(shape, value.dtype)
                tiles = []
                for index in range(start // part_length, -(-(start + prod(shape)) // part_length)):
                    part = _Part(weights.ranks[index], index * part_length - start, part_length)
                    tiles += _flat_tiles(files, number, key, tensor, part)
                slots[key, parameter] = tensor, tiles
                start += prod(shape)
    return slots


def _from_pieces(files: RankFiles, weights: Weights, parameters: Sequence[str]) -> _Slots | None:
    slots: _Slots = {}
    for number, parameter in enumerate(parameters):
        shape = weights.spreads[parameter].tensor.shape
        lengths: dict[str, int] = {}
        for rank in weights.ranks:
            for key, value in _slots(files, number, rank).items():
                if not _is_flat(value):
                    return None
                tensor, tiles = slots.setdefault((key, parameter), (StoredTensor(shape, value.dtype), []))
                part = _Part(rank, lengths.get(key, 0), value.shape[0])
                tiles += _flat_tiles(files, number, key, tensor, part)
                lengths[key] = part.start + part.length
        if any(length != prod(shape) for length in lengths.values()):
            return None
    return slots


class _Part(NamedTuple):
    """One rank's flat array."""

    rank: int
    start: int
    """Where it starts among one parameter's elements. This is negative if it starts in an earlier parameter."""
    length: int


def _flat_tiles(files: RankFiles, number: int, key: str, tensor: StoredTensor, part: _Part) -> list[ForeignTile]:
    elements = range(max(part.start, 0), min(part.start + part.length, prod(tensor.shape)))
    locate = files.locator(SLOTS, ("state", number, key), Shard(part.rank, (part.length,), {}), tensor.dtype)
    file = files.folder + files.name(SLOTS, part.rank)
    return late_flat_tiles(Box.whole(tensor.shape), elements, locate, elements.start - part.start, file, part.rank)
