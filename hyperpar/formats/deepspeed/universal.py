"""Universal checkpoints, which `ds_to_universal` writes: a folder for each parameter, and a file for each slot."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.deepspeed.arrays import CutTensors, JoinedArray, Tensor, as_shape, flat_length
from hyperpar.formats.deepspeed.tag_files import UNIVERSAL_FOLDER, TagFiles
from hyperpar.formats.deepspeed.training import Group, Training, named_group
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.small_reads import plain_number
from hyperpar.formats.unread import unread_entries
from hyperpar.layout import Shape

COMMON_FILE = "optimizer_state.pt"
MASTER = "fp32"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_OTHER_SLOTS = ("max_exp_avg_sq", "momentum_buffer")
_STEP = "step"


def read_universal(tag: TagFiles, model_states: Sequence[Mapping[str, Any]], is_sliced: bool) -> Training:
    """Reads the folder `zero`.

    Args:
        tag: The checkpoint's directory.
        model_states: The model file of each tensor-parallel rank and pipeline stage.
        is_sliced: Whether the shapes in those are the shapes of tensor-parallel slices.
    """
    common = tag.parse(f"{UNIVERSAL_FOLDER}/{COMMON_FILE}")
    buffers = [shapes for state in model_states for shapes in state["param_shapes"]]
    shapes = {name: as_shape(shape) for members in buffers for name, shape in members.items()}
    rank_count = common["partition_count"] if "fp32_flat_groups" in common else 1
    training = Training("universal", rank_count, wrapper=common)
    training.groups = _groups(common, model_states, training.notes)

    for group in training.groups:
        _add_group(tag, training, {name: None if is_sliced else shapes[name] for name in group["params"]})
    # A checkpoint from stage 3 keeps the steps in its common file, by sub-group.
    for buffer, slots in common.get("optimizer_state_dict", {}).get("state", {}).items():
        for name in buffers[buffer] if _STEP in slots else ():
            training.slots.setdefault(name, {}).setdefault(_STEP, plain_number(slots[_STEP]))

    # The other folders of the model's names hold copies of what the model's file has.
    copies = () if is_sliced else model_states[0]["module"] or ()
    entries = tag.storage.child(UNIVERSAL_FOLDER).names()
    training.unread += unread_entries(entries, {COMMON_FILE, *training.masters, *copies}, UNIVERSAL_FOLDER)
    tag.read.add(UNIVERSAL_FOLDER)
    return training


def _groups(common: Mapping[str, Any], model_states: Sequence[Mapping[str, Any]], notes: list[str]) -> list[Group]:
    groups: Any = common.get("param_groups")
    members = common.get("param_group_param_names")
    if members is not None:
        return [named_group(group, names) for group, names in zip(groups, members, strict=True)]

    all_buffers = [state["param_shapes"] for state in model_states]
    if groups is None:  # DeepSpeed did not keep them before 0.14
        groups = [{"params": [buffer]} for buffer in range(len(all_buffers[0]))]
    names: list[dict[str, Any]] = [{} for _ in groups]
    for buffers in all_buffers:
        if len(buffers) != sum(len(group["params"]) for group in groups):
            raise ValueError("its parameter groups do not fit those of the optimizer")
        for found, group in zip(names, groups, strict=True):
            found |= {name: None for buffer in group["params"] for name in buffers[buffer]}
    if model_states[0]["module"] is None:
        notes.append("only the first pipeline stage's parameter groups are stored, so every stage has their settings")
    return [named_group(group, found) for group, found in zip(groups, names, strict=True)]


def _add_group(tag: TagFiles, training: Training, shapes: Mapping[str, Shape | None]) -> None:
    """A group that has been updated has the same slots for all its parameters."""
    listings = {name: tag.storage.child(_folder(tag, name)).names() for name in shapes}
    files = {file for listing in listings.values() for file in listing}
    keys = [MASTER]
    if any(f"{key}.pt" in files for key in (*_MOMENTS, _STEP)):
        keys += _MOMENTS
    keys += [key for key in _OTHER_SLOTS if f"{key}.pt" in files]
    for name, shape in shapes.items():
        folder = _folder(tag, name)
        slots: dict[str, Any] = {key: _tensor(tag, f"{folder}/{key}.pt", shape) for key in keys}
        if f"{_STEP}.pt" in files:
            slots[_STEP] = plain_number(tag.parse(f"{folder}/{_STEP}.pt"))
        training.unread += unread_entries(listings[name], [f"{key}.pt" for key in slots], folder)
        training.masters[name] = slots.pop(MASTER)
        training.slots[name] = slots


def _folder(tag: TagFiles, parameter: str) -> str:
    if ".." in parameter.split("/") or "\0" in parameter:
        raise DamagedError(f"{tag.storage.location} has the parameter {parameter!r}, which names no folder within it")
    return f"{UNIVERSAL_FOLDER}/{parameter}"


def _tensor(tag: TagFiles, file: str, shape: Shape | None) -> Tensor:
    """From stage 3 it is flat, and otherwise it is in a dict, with its shape."""
    contents = tag.parse(file)
    with as_damage(tag.storage.path(file)):
        is_flat = isinstance(contents, FileArray)
        array = contents if is_flat else contents["param"]
        if not isinstance(array, FileArray):
            raise ValueError("it holds no tensor")
        # The converter takes the padding off a vocabulary.
        if shape in (None, array.shape) or (not is_flat and contents.get("vocab_tensor")):
            return Tensor(array, file)
        assert shape is not None
        if flat_length(array) != prod(shape):
            raise ValueError(f"expected a tensor of the shape {list(shape)}, found {list(array.shape)}")
        return Tensor(JoinedArray(shape, CutTensors([array])), file)
