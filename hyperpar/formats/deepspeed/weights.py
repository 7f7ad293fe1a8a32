"""The model's weights, of which some are in the optimizer's files and the rest in the model's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from hyperpar.formats.deepspeed.arrays import CutTensors, JoinedArray, Tensor, as_shape, flat_length, share_of
from hyperpar.formats.file_arrays import FileArray
from hyperpar.state.names import some_names

_EXTRA_STATE = "_extra_state"
_PLACEHOLDER_SHAPES = ((0,), (1,))  # what stage 3 leaves in a parameter's place; the second is from before 0.6


@dataclass
class Weights:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """In the dtypes that the model had."""
    buffers: list[str] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)
    """For each alias, the name that has its tensor."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """Whatever the model's `state_dict` holds beside tensors."""
    notes: list[str] = field(default_factory=list)


def gather_weights(
    state: Mapping[str, Any], file: str, masters: Mapping[str, Tensor], frozen: Mapping[str, Tensor], is_stage_3: bool
) -> Weights:
    """Puts a model together.

    Args:
        state: What the model's file holds.
        file: Its name.
        masters: The master weights.
        frozen: The frozen parameters, if the model's file does not have them whole.
        is_stage_3: Whether the file has placeholders for the parameters.
    """
    module = state["module"] or {}
    buffers = set(state.get("buffer_names") or ())
    weights = Weights(ties=_ties(state, masters, is_stage_3))
    lost = []
    for name in {**module, **masters, **frozen}:
        stored: Any = module.get(name)
        is_tensor = isinstance(stored, FileArray)
        is_placeholder = is_tensor and is_stage_3 and name not in buffers and _looks_like_placeholder(name, stored)
        whole = Tensor(stored, file) if is_tensor and not is_placeholder else frozen.get(name)
        if name in weights.ties:
            continue
        if name in masters:
            master = masters[name]
            is_copy = whole is not None and whole.array.shape == master.array.shape
            # DeepSpeed itself rounds the master weights to get the model's.
            rounded = master.as_dtype(stored.dtype) if is_tensor else master
            weights.tensors[name] = whole if whole is not None and is_copy else rounded
        elif whole is not None:
            weights.tensors[name] = whole
            weights.buffers += [name] if name in buffers else []
        elif is_placeholder:
            lost.append(name)
        else:
            weights.extra_state[name] = stored

    weights.ties = {alias: name for alias, name in weights.ties.items() if name in weights.tensors}
    if lost:
        weights.notes.append(f"DeepSpeed stored only placeholders for {some_names(lost)}, so they are not shown")
    return weights


def with_flat_module(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Megatron's models nest their `state_dict`, though their parameters have the usual dotted names."""
    module = state["module"]
    return state if module is None else {**state, "module": dict(_leaves(module, ""))}


def _leaves(module: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in module.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and not name.endswith(_EXTRA_STATE):
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value


def frozen_in_stage_3(states: Sequence[Mapping[str, Any]], label: str) -> dict[str, Tensor]:
    """Each rank's model file has its share of every frozen parameter."""
    frozen = {}
    for name, stored_shape in states[0]["frozen_param_shapes"].items():
        shape = as_shape(stored_shape)
        shares = [state["frozen_param_fragments"][name] for state in states]
        expected = share_of(prod(shape), len(states))
        for rank, share in enumerate(shares):
            if flat_length(share) != expected:
                raise ValueError(f"expected {expected} elements of {name} from rank {rank}, found {list(share.shape)}")
        frozen[name] = Tensor(JoinedArray(shape, CutTensors(shares)), label)
    return frozen


def ties_by_memory(module: Mapping[str, Any], preferred: Mapping[str, Any]) -> dict[str, str]:
    """The names that have the very same tensor as another. A preferred name is the one that holds it."""
    holders: dict[FileArray, str] = {}
    ties = {}
    for name in sorted(module, key=lambda name: name not in preferred):
        array = module[name]
        if isinstance(array, FileArray) and 0 not in array.shape:
            holder = holders.setdefault(array, name)
            if holder != name and name not in preferred:
                ties[name] = holder
    return ties


def _ties(state: Mapping[str, Any], masters: Mapping[str, Tensor], is_stage_3: bool) -> dict[str, str]:
    module = state["module"] or {}
    ties = {} if is_stage_3 else ties_by_memory(module, masters)
    own_tensors = {*masters, *(state.get("frozen_param_shapes") or ())}
    for alias, name in dict(state.get("shared_params") or {}).items():
        if alias not in module or name not in module or alias in own_tensors or name in ties:
            continue
        # DeepSpeed may go by the address alone, which an empty tensor can share with any other.
        if module[alias].shape == module[name].shape:
            ties[alias] = name
    return ties


def _looks_like_placeholder(name: str, array: FileArray) -> bool:
    return array.shape in _PLACEHOLDER_SHAPES and not name.endswith(_EXTRA_STATE)
