"""Joins the ranks' files of one step into whole tensors, by a strategy or as replicas."""

from collections.abc import Collection, Mapping
from itertools import islice
from math import prod
from typing import NamedTuple

from hyperpar.errors import DamagedError, InvalidValueError, UnsupportedFormatError
from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer
from hyperpar.formats.mindspore.slots import find_slots
from hyperpar.formats.mindspore_runs.flat import Flat, joined
from hyperpar.formats.mindspore_runs.slices import place
from hyperpar.formats.mindspore_runs.strategy import Layout, Strategy
from hyperpar.formats.mindspore_runs.views import is_bookkeeping
from hyperpar.formats.tiles import TileTable
from hyperpar.layout import Box
from hyperpar.metadata import StoredTensor
from hyperpar.state.names import some_names

# Data parallelism does not average these, so each rank has its own.
_STATISTICS = ("moving_mean", "moving_variance")
_COMPARED_TENSORS = 64
_WHERE_STRATEGY_GOES = "put the run's strategy file in the directory that has the rank_N folders"


class _Whole(NamedTuple):
    tensor: StoredTensor
    boxes: dict[int, Box]
    """By rank."""


def stage_size(strategy: Strategy) -> int:
    """The number of ranks in a pipeline stage. Each stage is a run of ranks."""
    return max(prod(layout.dev_matrix) for layouts in strategy.values() for layout in layouts.values())


def join_ranks(location: str, ranks: Mapping[int, Flat], strategy: Strategy | None) -> Flat:
    holders: dict[str, list[int]] = {}
    for rank, flat in ranks.items():
        for name in flat.reader.metadata.tensors:
            holders.setdefault(name, []).append(rank)
    table = TileTable(location)
    placer = _Placer(ranks, strategy or {}, holders)
    wholes = {name: placer.whole(name, holders[name], is_sliced=True) for name in holders}
    if _were_gathered(ranks, wholes):
        wholes = {name: placer.whole(name, holders[name], is_sliced=False) for name in holders}
        table.notes.append(
            "the strategy splits tensors, but the ranks' files begin with the same values, so they are read as whole "
            "copies, which integrated_save=True writes"
        )

    own_to_rank = [name for name, whole in wholes.items() if _differs_by_rank(name, whole, placer.parameters)]
    for name in own_to_rank:
        wholes[name] = _first_copies(wholes[name])
    if strategy is None:
        _check_replicas_agree(location, ranks, wholes)
    for name, whole in wholes.items():
        tiles = [ranks[rank].reader.foreign_tiles(name) for rank in whole.boxes]
        pairs = zip(whole.boxes.items(), tiles, strict=True)
        table.add(name, whole.tensor, [tile._replace(box=box, rank=rank) for (rank, box), own in pairs for tile in own])
        table.arrays[name] = ranks[next(iter(whole.boxes))].arrays[name]
    for flat in reversed(list(ranks.values())):
        table.values |= flat.reader.metadata.values

    statistics = [name for name in own_to_rank if name.endswith(_STATISTICS)]
    if statistics:
        table.notes.append(f"each rank has its own {some_names(statistics)}, and the first rank's are read")
    if strategy is None and any(len(own) < len(ranks) for own in holders.values()):
        table.notes.append(
            f"the {len(ranks)} ranks hold different tensors, as with remove_redundancy or a pipeline. Each is taken to "
            f"be whole; if they are slices, {_WHERE_STRATEGY_GOES}"
        )
    return joined(table, list(ranks.values()), {"world_size": len(ranks)})


class _Placer:
    def __init__(self, ranks: Mapping[int, Flat], strategy: Strategy, holders: Mapping[str, list[int]]) -> None:
        self._ranks = ranks
        self._strategy = strategy
        self._stage_size = stage_size(strategy) if strategy else 1
        slots = find_slots(holders)
        self.parameters = slots.keys()
        self._parameters_by_slot = {name: parameter for parameter, own in slots.items() for name in own.values()}

    def whole(self, name: str, holders: list[int], is_sliced: bool) -> _Whole:
        layout, owners = self._layout(name, holders)
        whole = None
        boxes = {}
        for rank in owners:
            own = self._ranks[rank].reader.metadata
            local = own.tensors[name]
            shape, boxes[rank] = local.shape, Box.whole(local.shape)
            if layout is not None and is_sliced:
                try:
                    shape, boxes[rank] = place(layout, local.shape, rank)
                except InvalidValueError as error:
                    raise UnsupportedFormatError(
                        f"cannot place {name!r} of {own.location} by the strategy: {error}. If the strategy is this "
                        "run's, merge the files with MindSpore's merge_sliced_parameter"
                    ) from None
            whole = whole or StoredTensor(shape, local.dtype)
            if whole != (shape, local.dtype):
                first = self._ranks[owners[0]].reader.metadata
                raise DamagedError(
                    f"{name!r} is {local} in {own.location}, but {first.tensors[name]} in {first.location}"
                )
        assert whole is not None
        return _Whole(whole, boxes)

    def _layout(self, name: str, holders: list[int]) -> tuple[Layout | None, list[int]]:
        """Also gives the ranks whose copies count. Another stage may have saved one that it never trained."""
        for listed_name in (name, self._parameter_of(name, holders[0])):
            stages = [stage for stage in sorted(self._strategy) if listed_name in self._strategy[stage]]
            for stage in stages:
                owners = [rank for rank in holders if rank // self._stage_size == stage]
                if owners:
                    return self._strategy[stage][listed_name], owners
            if stages:
                lacking = self._ranks[stages[0] * self._stage_size].reader.metadata.location
                raise DamagedError(f"the strategy gives {name!r} to pipeline stage {stages[0]}, but {lacking} lacks it")
        return None, holders

    def _parameter_of(self, name: str, rank: int) -> str:
        """A strategy may leave slots out. One that has its parameter's shape is split as that is."""
        parameter = self._parameters_by_slot.get(name, "")
        tensors = self._ranks[rank].reader.metadata.tensors
        is_alike = parameter not in tensors or tensors[parameter].shape == tensors[name].shape
        return parameter if is_alike else ""


def _were_gathered(ranks: Mapping[int, Flat], wholes: Mapping[str, _Whole]) -> bool:
    """A strategy has no shapes, so only the data shows that the ranks saved whole tensors. Trained slices differ."""
    is_any_split = False
    for name, whole in wholes.items():
        holder_of_box = {box: rank for rank, box in whole.boxes.items()}
        if len(holder_of_box) > 1:
            is_any_split = True
            if len({ranks[rank].peek(name).tobytes() for rank in holder_of_box.values()}) > 1:
                return False
    return is_any_split


def _differs_by_rank(name: str, whole: _Whole, parameters: Collection[str]) -> bool:
    has_replicas = len(set(whole.boxes.values())) < len(whole.boxes)
    is_shared_count = is_number_of_optimizer(name) or name == "step_num"
    is_appended = name not in parameters and is_bookkeeping(name, whole.tensor) and not is_shared_count
    return has_replicas and (name.endswith(_STATISTICS) or is_appended)


def _first_copies(whole: _Whole) -> _Whole:
    first_holders: dict[Box, int] = {}
    for rank, box in whole.boxes.items():
        first_holders.setdefault(box, rank)
    return _Whole(whole.tensor, {rank: box for box, rank in first_holders.items()})


def _check_replicas_agree(location: str, ranks: Mapping[int, Flat], wholes: Mapping[str, _Whole]) -> None:
    """Reading compares all of them. This quick look tells slices from replicas before their shapes are shown."""
    replicated = ((name, list(whole.boxes)) for name, whole in wholes.items() if len(whole.boxes) > 1)
    for name, holders in islice(replicated, _COMPARED_TENSORS):
        first = ranks[holders[0]]
        expected = first.peek(name).tobytes()
        for other in (ranks[rank] for rank in {holders[1], holders[-1]}):
            if other.peek(name).tobytes() != expected:
                raise DamagedError(
                    f"{name!r} differs between {first.reader.metadata.location} and {other.reader.metadata.location}, "
                    f"and {location} has no strategy file in or beside it. If these are slices, {_WHERE_STRATEGY_GOES}"
                )
