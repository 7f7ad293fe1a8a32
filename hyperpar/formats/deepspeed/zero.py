"""The `optim_states` files of ZeRO and of BF16_Optimizer: each rank's flat slices of the master weights and slots."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.deepspeed.arrays import (
    CutGroup,
    CutTensors,
    JoinedArray,
    Tensor,
    as_shape,
    flat_length,
    share_of,
)
from hyperpar.formats.deepspeed.tag_files import TagFiles
from hyperpar.formats.deepspeed.training import Training, named_group
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.small_reads import plain_number
from hyperpar.layout import Shape
from hyperpar.state.containers import is_plain

_STAGE_3_MASTERS = "fp32_flat_groups"
_STAGE_2_MASTERS = "single_partition_of_fp32_groups"
_NVME_FOLDER = "offloaded_tensors"
_ALIGNMENT = 2  # stages 1 and 2 pad a group to a multiple of this many elements for each rank


class _Rank(NamedTuple):
    """One rank's file. A *buffer* is one flat tensor: a parameter group, or one of its sub-groups in stage 3."""

    path: str
    masters: Sequence[FileArray]
    slots: Mapping[int, Mapping[str, Any]]
    """By the buffer's number. A rank that has nothing of a buffer may lack its slots."""


class _Place(NamedTuple):
    """Where a parameter lies in its buffer."""

    name: str
    shape: Shape
    offset: int


class ZeroFiles:
    """Parses the files of all the ranks. It keeps the whole contents of the first only, since they are much alike."""

    def __init__(self, tag: TagFiles) -> None:
        _check_is_readable(tag)
        first_name = tag.optimizer_files[0].name
        first = tag.parse(first_name)
        with as_damage(tag.storage.path(first_name)):
            self._wrapper = first["optimizer_state_dict"]
            self._own_shapes = first.get("param_shapes")  # they were here until DeepSpeed 0.6
            if not is_zero_file(first):
                raise UnsupportedFormatError(
                    f"{tag.storage.path(first_name)} has neither {_STAGE_3_MASTERS} nor {_STAGE_2_MASTERS}, so it is "
                    "from a DeepSpeed before 0.5, or from a fork; load and save it with a current DeepSpeed"
                )
            names = tag.of_all_ranks(tag.optimizer_files, _rank_count(self._wrapper))
        self.is_stage_3 = _STAGE_3_MASTERS in self._wrapper
        self._label = first_name.replace("pp_rank_0", "pp_rank_*")
        self._ranks = [self._rank(tag, name, first if name == first_name else tag.parse(name)) for name in names]

    def training(self, model_state: Mapping[str, Any]) -> Training:
        """Only the model's file says which parameters the buffers hold."""
        shapes = model_state.get("param_shapes") or self._own_shapes
        if not shapes:
            raise ValueError("it has no param_shapes, which say what the optimizer's files hold")
        groups = [shapes] if isinstance(shapes, Mapping) else shapes
        places = self._stage_3_places(groups) if self.is_stage_3 else self._stage_2_places(groups)

        training = Training(self._kind(), len(self._ranks), wrapper=self._wrapper)
        odd_keys: list[str] = []
        for buffer, members in enumerate(places):
            odd_keys += self._add_buffer(training, buffer, members)
        for group in self._groups():
            names = [place.name for buffer in group["params"] for place in places[buffer]]
            training.groups.append(named_group(group, names))
        if odd_keys:
            training.leave_out_optimizer(f"its {odd_keys[0]} does not have a number for each element of the weights")
        return training

    def _rank(self, tag: TagFiles, name: str, contents: Any) -> _Rank:
        path = tag.storage.path(name)
        with as_damage(path):
            wrapper = contents["optimizer_state_dict"]
            if _rank_count(wrapper) != _rank_count(self._wrapper):
                raise _mixed_error(path, "number of ranks", _rank_count(self._wrapper), _rank_count(wrapper))
            masters = wrapper[_STAGE_3_MASTERS if self.is_stage_3 else _STAGE_2_MASTERS]
            if None in map(flat_length, masters):
                raise ValueError("its master weights are not flat tensors")
            inner = self._inner(wrapper)
            slots = dict(enumerate(inner)) if isinstance(inner, list) else inner.get("state", {})
            return _Rank(path, masters, slots)

    def _inner(self, wrapper: Mapping[str, Any]) -> Any:
        """The optimizer's `state_dict`; or a list of each group's slots, with `elastic_checkpoint`.

        People strip it from the files to save space.
        """
        return wrapper.get("optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state") or {}

    def _groups(self) -> Sequence[Mapping[str, Any]]:
        """The parameter groups, with their buffers' numbers in `params`."""
        inner = self._inner(self._wrapper)
        if not isinstance(inner, list):
            return list(inner.get("param_groups", ()))
        step = self._wrapper.get("base_optimizer_state_step")
        return [{"params": [buffer], "step": step} for buffer in range(len(inner))]

    def _kind(self) -> str:
        stage = self._wrapper.get("zero_stage")
        if stage is None:
            return "BF16_Optimizer"
        (number,) = getattr(stage, "arguments", [stage])  # it may be a member of an enum
        return f"ZeRO stage {number}"

    def _lengths(self, buffer: int) -> list[int]:
        return [rank.masters[buffer].shape[0] for rank in self._ranks]

    def _stage_2_places(self, groups: Sequence[Mapping[str, Any]]) -> list[list[_Place]]:
        self._check_buffer_count(len(groups))
        all_paddings = self._wrapper.get("param_alignment_paddings") or [[0] * len(shapes) for shapes in groups]
        places = []
        for buffer, (shapes, paddings) in enumerate(zip(groups, all_paddings, strict=True)):
            members = []
            offset = 0
            for (name, shape), padding in zip(shapes.items(), as_shape(paddings), strict=True):
                members.append(_Place(name, as_shape(shape), offset))
                offset += prod(shape) + padding
            stored = sum(self._lengths(buffer))
            if not offset <= stored < offset + _ALIGNMENT * len(self._ranks):
                raise _mixed_error(self._ranks[0].path, f"size of group {buffer} on all ranks", offset, stored)
            places.append(members)
        return places

    def _stage_3_places(self, groups: Sequence[Mapping[str, Any]]) -> list[list[_Place]]:
        """The parameters fill one buffer after another."""
        lengths = [master.shape[0] for master in self._ranks[0].masters]
        self._check_buffer_count(len(lengths))
        places: list[list[_Place]] = [[] for _ in lengths]
        filled = [0] * len(lengths)
        buffer = 0
        for shapes in groups:
            for name, shape in shapes.items():
                share = share_of(prod(as_shape(shape)), len(self._ranks))
                while share and filled[buffer] >= lengths[buffer] and buffer + 1 < len(lengths):
                    buffer += 1
                places[buffer].append(_Place(name, as_shape(shape), filled[buffer]))
                filled[buffer] += share
        for rank in self._ranks:
            for buffer, master in enumerate(rank.masters):
                if master.shape[0] != filled[buffer]:
                    raise _mixed_error(rank.path, f"size of sub-group {buffer}", filled[buffer], master.shape[0])
        return places

    def _check_buffer_count(self, expected: int) -> None:
        for rank in self._ranks:
            if len(rank.masters) != expected:
                raise _mixed_error(rank.path, "number of groups", expected, len(rank.masters))

    def _add_buffer(self, training: Training, buffer: int, members: Sequence[_Place]) -> list[str]:
        """Returns the keys of the slots that cannot be divided among the parameters."""
        # The last ranks may hold nothing but padding.
        lengths = self._lengths(buffer) if self.is_stage_3 else _without_padding(self._lengths(buffer), members)
        holders = self._ranks[: len(lengths)]

        def tensors(partitions: Sequence[FileArray]) -> list[Tensor]:
            source = CutTensors(partitions) if self.is_stage_3 else CutGroup(partitions, lengths)
            return [Tensor(JoinedArray(place.shape, source, place.offset), self._label) for place in members]

        names = [place.name for place in members]
        training.masters |= zip(names, tensors([rank.masters[buffer] for rank in holders]), strict=True)
        odd_keys = []
        for key in dict.fromkeys(key for rank in holders for key in rank.slots.get(buffer, ())):
            values = [_slot(rank, buffer, key) for rank in holders]
            if key == "step" or is_plain(values[0]):
                by_parameter = [_agreed(holders, key, values)] * len(members)
            elif isinstance(values[0], FileArray) and not values[0].shape:
                by_parameter = [Tensor(values[0], self._label)] * len(members)
            elif self._are_elementwise(values, lengths):
                by_parameter = tensors(values)
            else:
                odd_keys.append(key)
                continue
            for name, value in zip(names, by_parameter, strict=True):
                training.slots.setdefault(name, {})[key] = value
        return odd_keys

    def _are_elementwise(self, slots: Sequence[Any], lengths: Sequence[int]) -> bool:
        """A slot keeps the padding that stages 1 and 2 take off the master weights."""
        most_padding = 0 if self.is_stage_3 else _ALIGNMENT * len(self._ranks)
        found = [flat_length(slot) for slot in slots]
        last = found.pop()
        return found == lengths[:-1] and last is not None and 0 <= last - lengths[-1] <= most_padding


def is_zero_file(contents: Mapping[str, Any]) -> bool:
    wrapper = contents.get("optimizer_state_dict")
    return isinstance(wrapper, Mapping) and (_STAGE_3_MASTERS in wrapper or _STAGE_2_MASTERS in wrapper)


def _check_is_readable(tag: TagFiles) -> None:
    location = tag.storage.location
    if _NVME_FOLDER in tag.names:
        raise UnsupportedFormatError(
            f"{location} was saved with the optimizer offloaded to NVMe, and the swap files in {_NVME_FOLDER} do not "
            "say which tensors they hold. Load it in DeepSpeed, and take the weights with engine.save_16bit_model"
        )
    by_precision = {file.precision: file.name for file in reversed(tag.optimizer_files)}
    if len(by_precision) > 1:
        raise UnsupportedFormatError(
            f"{location} has both {' and '.join(by_precision.values())}, from different saves under one tag; "
            "remove the files of the older"
        )


def _rank_count(wrapper: Mapping[str, Any]) -> Any:
    counts = wrapper["partition_count"]
    return max(counts) if isinstance(counts, list) else counts


def _without_padding(lengths: Sequence[int], members: Sequence[_Place]) -> list[int]:
    """How many of a group's elements each rank holds, up to the last rank that holds any."""
    left = max((place.offset + prod(place.shape) for place in members), default=0)
    kept = []
    for length in lengths:
        kept.append(min(length, left))
        left -= kept[-1]
        if not left:
            break
    return kept


def _slot(rank: _Rank, buffer: int, key: str) -> Any:
    slots = rank.slots.get(buffer, {})
    if key not in slots:
        raise _mixed_error(rank.path, f"slot of group {buffer}", key, "none")
    return slots[key]


def _agreed(ranks: Sequence[_Rank], key: str, values: Sequence[Any]) -> Any:
    """Slices have nothing but their step to show which save they are from."""
    first = plain_number(values[0])
    for rank, value in zip(ranks[1:], map(plain_number, values[1:]), strict=True):
        if key == "step" and value != first:
            raise _mixed_error(rank.path, "step", first, value)
    return first


def _mixed_error(path: str, what: str, expected: object, found: object) -> DamagedError:
    return DamagedError(
        f"{path} does not fit the files beside it: expected {expected} as the {what}, found {found}. The directory "
        "seems to mix the files of several saves; copy it again, or use another checkpoint"
    )
