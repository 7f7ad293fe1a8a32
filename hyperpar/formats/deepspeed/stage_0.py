"""Without ZeRO, the optimizer's state is in the model's file, and nothing there names its parameters."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from hyperpar import dtypes
from hyperpar.formats.deepspeed.arrays import CutTensors, JoinedArray, Tensor, flat_length
from hyperpar.formats.deepspeed.training import Training, named_group
from hyperpar.formats.deepspeed.weights import ties_by_memory
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.optimizers import stored_shape
from hyperpar.formats.pytorch.positions import name_positions
from hyperpar.layout import Shape
from hyperpar.metadata import StoredTensor
from hyperpar.state.containers import is_plain

_KIND = "ZeRO stage 0"
_FLAT_MASTERS = "fp32_groups_flat"
_MASTERS = "fp32_groups"
_BY_POSITION = "DeepSpeed stored the optimizer's state by position"


def read_stage_0(state: Mapping[str, Any], file: str) -> Training:
    stored = state.get("optimizer")
    if stored is None:
        return Training(_KIND)
    is_wrapped = "optimizer_state_dict" in stored
    training = Training(_KIND, wrapper=stored if is_wrapped else {}, is_in_model_file=True)
    inner = stored["optimizer_state_dict"] if is_wrapped else stored
    if not {"state", "param_groups"} <= inner.keys():
        training.by_position = stored
    elif _FLAT_MASTERS in stored:
        _add_flat_groups(training, inner, _parameters(state), file)
    else:
        _add_separate_tensors(training, inner, _parameters(state), file)
    return training


def _parameters(state: Mapping[str, Any]) -> dict[str, FileArray]:
    """The tensors that may have been trained, in the model's order."""
    module = state["module"]
    others = {*(state.get("buffer_names") or ()), *ties_by_memory(module, {})}
    return {name: array for name, array in module.items() if isinstance(array, FileArray) and name not in others}


def _add_separate_tensors(
    training: Training, inner: Mapping[str, Any], parameters: Mapping[str, FileArray], file: str
) -> None:
    """A bare optimizer, or FP16_UnfusedOptimizer, which has a master copy of each parameter."""
    groups = inner["param_groups"]
    masters = training.wrapper.get(_MASTERS)
    stored_names = _stored_names(groups, parameters)
    names = stored_names or _guessed_names(inner, masters, parameters)
    # Nested slots, such as Shampoo's, keep their structure only by position.
    values = (value for slots in inner["state"].values() for value in slots.values())
    if names is None or not all(isinstance(value, FileArray) or is_plain(value) for value in values):
        training.by_position = inner
        training.notes.append(f"{_BY_POSITION}, so only a PyTorch optimizer with the same groups can take it")
        training.unread += ["the master copy of the weights (it is stored by position)"] if masters else []
        return

    training.is_guess = stored_names is None
    if training.is_guess:
        training.notes.append(f"{_BY_POSITION}, and it was matched by the order and shapes of the model's parameters")
    for number, (group, own) in enumerate(zip(groups, names, strict=True)):
        training.groups.append(named_group(group, own))
        for position, (key, name) in enumerate(zip(group["params"], own, strict=True)):
            slots = inner["state"].get(key, {})
            training.slots[name] = {slot: _as_slot(slot, value, file) for slot, value in slots.items()}
            if masters is not None:
                training.masters[name] = Tensor(masters[number][position], file)


def _stored_names(groups: Sequence[Mapping[str, Any]], parameters: Mapping[str, FileArray]) -> list[list[str]] | None:
    """PyTorch keeps the names if it is given them. They are of no use once DeepSpeed has dropped frozen parameters."""
    names = [list(group.get("param_names", ())) for group in groups]
    are_complete = all(len(own) == len(group["params"]) for own, group in zip(names, groups, strict=True))
    return names if are_complete and all(name in parameters for own in names for name in own) else None


def _guessed_names(
    inner: Mapping[str, Any], masters: Sequence[Sequence[FileArray]] | None, parameters: Mapping[str, FileArray]
) -> list[list[str]] | None:
    def shape_of(key: Any) -> Shape | None:
        arrays = {slot: value for slot, value in inner["state"].get(key, {}).items() if isinstance(value, FileArray)}
        tensors = {slot: StoredTensor(array.shape, array.dtype) for slot, array in arrays.items()}
        return stored_shape({slot: slot for slot in tensors}, tensors)

    if masters is None:
        shapes = [[shape_of(key) for key in group["params"]] for group in inner["param_groups"]]
    else:
        shapes = [[master.shape for master in group] for group in masters]
    return name_positions(shapes, {name: array.shape for name, array in parameters.items()})


def _add_flat_groups(
    training: Training, inner: Mapping[str, Any], parameters: Mapping[str, FileArray], file: str
) -> None:
    """FP16_Optimizer flattens each group. The model's weights are views of a flat tensor with the same order."""
    runs = _adjacent(parameters)
    sizes = [sum(prod(parameters[name].shape) for name in run) for run in runs]
    masters = training.wrapper[_FLAT_MASTERS]
    if any(sizes.count(flat_length(master) or 0) != 1 for master in masters):
        training.leave_out_optimizer("nothing shows which parameters its flat groups and master weights hold")
        return

    for master, group in zip(masters, inner["param_groups"], strict=True):
        names = runs[sizes.index(master.shape[0])]
        training.groups.append(named_group(group, names))
        slots = inner["state"].get(group["params"][0], {})
        offset = 0
        for name in names:
            shape = parameters[name].shape
            training.masters[name] = _part_of(master, offset, shape, file)
            training.slots[name] = {
                key: _part_of(value, offset, shape, file)
                if flat_length(value) == master.shape[0] and key != "step"
                else _as_slot(key, value, file)
                for key, value in slots.items()
            }
            offset += prod(shape)


def _adjacent(parameters: Mapping[str, FileArray]) -> Sequence[list[str]]:
    """The runs of tensors that follow one another in the file with no gap. Separate storages always have one."""
    runs: list[list[str]] = []
    end = None
    for name, array in sorted(parameters.items(), key=lambda item: item[1].offset):
        if 0 in array.shape:
            continue
        if array.offset != end:
            runs.append([])
        runs[-1].append(name)
        end = array.offset + prod(array.shape) * dtypes.itemsize(array.dtype)
    return runs


def _part_of(flat: FileArray, offset: int, shape: Shape, file: str) -> Tensor:
    return Tensor(JoinedArray(shape, CutTensors([flat]), offset), file)


def _as_slot(key: str, value: Any, file: str) -> Any:
    return Tensor(value, file) if isinstance(value, FileArray) and key != "step" else value
