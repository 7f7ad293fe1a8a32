"""Finds the names of the parameters whose state one rank's optimizer has saved by position, or in flat buffers.

Both follow the order of the model's parameters. A match counts only if every size fits, and is otherwise not made.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.flat_ranges import flat_slice
from hyperpar.formats.megatron.common import EXTRA_STATE, Group, settings_of, torch_state
from hyperpar.formats.megatron.numbering import is_of_an_expert
from hyperpar.formats.pytorch.small_reads import first_elements
from hyperpar.state.optimizers.record import MASTER_COPY, STEP

_BUFFER_NAMES = (EXTRA_STATE, "expert_bias", "local_tokens_per_expert", "inv_freq")
_OUTER_WEIGHTS = ("word_embeddings.weight", "output_layer.weight")
_ALIGNMENTS = (1, 64)  # of a parameter's start within a buffer, in older and in newer releases
_COMPARED_ELEMENTS = 4


class Parameter(NamedTuple):
    chunk: int
    name: str
    array: FileArray


class State(NamedTuple):
    """What an optimizer has for one parameter."""

    slots: Mapping[str, FileArray]
    settings: Group | None
    """Those of its group, if that is known."""


def parameters_of(chunks: Sequence[Mapping[str, Any]]) -> list[Parameter]:
    """The entries that `named_parameters()` would give: no buffers, and a tied weight once."""
    parameters: dict[FileArray, Parameter] = {}
    for chunk, entries in enumerate(chunks):
        for name, value in entries.items():
            if isinstance(value, FileArray) and not name.endswith(_BUFFER_NAMES):
                parameters.setdefault(value, Parameter(chunk, name, value))
    return list(parameters.values())


def match_positions(
    optimizers: Sequence[Mapping[str, Any]], parameters: Sequence[Parameter]
) -> dict[Parameter, State] | None:
    groups = [group for saved in optimizers for group in torch_state(saved)["param_groups"] if group["params"]]
    states = {}
    for saved in optimizers:
        inner = torch_state(saved)
        masters = saved.get("fp32_from_fp16_params", saved.get("fp32_from_fp16"))
        for index, group in enumerate(inner["param_groups"]):
            members = [parameter for parameter in parameters if group["params"] and _is_in(parameter, group, groups)]
            halves = [parameter for parameter in members if parameter.array.dtype != "float32"]
            if len(members) != len(group["params"]) or (masters and len(masters[index]) != len(halves)):
                return None
            copies = dict(zip(halves, masters[index], strict=True)) if masters else {}
            for number, parameter in zip(group["params"], members, strict=True):
                slots = {key: value for key, value in inner["state"].get(number, {}).items() if key != STEP}
                if parameter in copies:
                    slots[MASTER_COPY] = copies[parameter]
                fits = all(
                    isinstance(slot, FileArray) and slot.shape == parameter.array.shape for slot in slots.values()
                )
                if not fits or parameter in states:
                    return None
                states[parameter] = State(slots, settings_of(group))
    return states


def _is_in(parameter: Parameter, group: Group, groups: Sequence[Group]) -> bool:
    """Megatron's rule for its groups. A trait counts only if the groups differ in it."""
    own = {
        "is_not_decayed": parameter.name.endswith(".bias") or len(parameter.array.shape) == 1,
        "is_expert_parallel": is_of_an_expert(parameter.name),
        "is_decoupled_lr": parameter.name.endswith(_OUTER_WEIGHTS),
    }
    traits = _traits(group)
    telling = {trait for other in groups for trait, value in _traits(other).items() if value != traits[trait]}
    return all(own[trait] == traits[trait] for trait in telling)


def _traits(group: Group) -> dict[str, bool]:
    return {
        "is_not_decayed": group.get("wd_mult", group.get("weight_decay")) == 0,
        "is_expert_parallel": bool(group.get("is_expert_parallel")),
        "is_decoupled_lr": bool(group.get("is_decoupled_lr")),
    }


def match_buffers(saved: Any, parameters: Sequence[Parameter]) -> dict[Parameter, State] | None:
    """Takes what `distrib_optim.pt` holds: for each optimizer, a buffer for each chunk of the model and each dtype."""
    optimizers = saved if isinstance(saved, list) else [saved]
    states: dict[Parameter, State] = {}
    for index, optimizer in enumerate(optimizers):
        if optimizer is None:  # another rank has saved it
            continue
        members: dict[tuple[int, str], list[Parameter]] = {}
        for parameter in parameters:
            if len(optimizers) == 1 or is_of_an_expert(parameter.name) == bool(index):
                members.setdefault((parameter.chunk, parameter.array.dtype), []).append(parameter)
        buffers = [buffer for key, by_dtype in optimizer.items() if type(key) is int for buffer in by_dtype.values()]
        if len(buffers) != len(members):
            return None
        for buffer, own in zip(buffers, members.values(), strict=True):
            layouts = (_cut_buffer(buffer, own, alignment) for alignment in _ALIGNMENTS)
            found = next(filter(None, layouts), None)
            if found is None:
                return None
            states |= found
    return states


def _cut_buffer(
    buffer: Mapping[str, Any], parameters: Sequence[Parameter], alignment: int
) -> dict[Parameter, State] | None:
    """A buffer has the parameters in reverse. Its float32 copy of each shows whether that is where it should be."""
    # Early releases kept the buckets apart, each with padding at its end.
    has_buckets = isinstance(buffer["param"], list)
    buckets: dict[str, Any] = {
        MASTER_COPY if key == "param" else key: value if has_buckets else [value]
        for key, value in buffer.items()
        if isinstance(value, FileArray | list)
    }
    lengths = [bucket.shape[0] for bucket in buckets[MASTER_COPY]]
    states = {}
    index = 0
    stop = 0
    for parameter in reversed(parameters):
        shape = parameter.array.shape
        start = -(-stop // alignment) * alignment
        if start + prod(shape) > lengths[index]:
            index += 1
            start = 0
        stop = start + prod(shape)
        if index == len(lengths) or stop > lengths[index]:
            return None
        slots = {key: replace(flat_slice(flat[index], start, stop), shape=shape) for key, flat in buckets.items()}
        if not _starts_alike(slots[MASTER_COPY], parameter.array):
            return None
        states[parameter] = State(slots, None)
    is_used_up = index == len(lengths) - 1 and (has_buckets or stop == lengths[index])
    return states if is_used_up else None


def _starts_alike(master: FileArray, weight: FileArray) -> bool:
    expected = first_elements(weight, _COMPARED_ELEMENTS)
    return first_elements(master, _COMPARED_ELEMENTS).astype(expected.dtype).tobytes() == expected.tobytes()
