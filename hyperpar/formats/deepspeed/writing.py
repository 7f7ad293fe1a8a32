"""Writes a universal checkpoint, as `ds_to_universal` makes one from ZeRO stage 1 or 2."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperpar.formats.deepspeed.contents import MODEL_FILE
from hyperpar.formats.deepspeed.tag_files import UNIVERSAL_FOLDER, UNIVERSAL_POINTER
from hyperpar.formats.deepspeed.universal import COMMON_FILE, MASTER
from hyperpar.formats.pytorch.exports.completing import step_as
from hyperpar.formats.pytorch.exports.contents import Entry, Optimizer, Stored
from hyperpar.formats.pytorch.exports.settings import with_betas
from hyperpar.formats.pytorch.exports.source_view import SOURCE_KEY
from hyperpar.formats.pytorch.exports.values import as_pickled, pickled_tree
from hyperpar.formats.pytorch.pickling import Call, Tensor, torch_save
from hyperpar.rules.casting import cast
from hyperpar.state.optimizers.record import STEP

# DeepSpeed refuses a checkpoint with no version. This is the first that kept the parameter groups in this layout.
_LAYOUT_VERSION = "0.14.0"
_WIDENED = ("bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class Universal:
    step: int
    samples: int | None
    module: Mapping[str, Entry]
    """The model's `state_dict`."""
    optimizer: Optimizer
    scheduler: Mapping[str, Entry]
    client: Mapping[str, Entry]

    @property
    def tag(self) -> str:
        return f"global_step{self.step}_universal"


def write_universal(universal: Universal, source: str, path: Path) -> None:
    """Writes into a directory. `source` is what `describe_source` gave."""
    optimizer = universal.optimizer
    zero = path / universal.tag / UNIVERSAL_FOLDER
    zero.mkdir(parents=True)
    _save(_model_state(universal), zero.parent / MODEL_FILE)
    _save(_common_state(optimizer) | {SOURCE_KEY: source}, zero / COMMON_FILE)
    for name in optimizer.parameters:
        folder = zero / name
        folder.mkdir()
        weights = optimizer.masters.get(name, universal.module[name])
        _save({"param": _in_float32(weights.content)}, folder / f"{MASTER}.pt")
        for key, entry in optimizer.slots.get(name, {}).items():
            _save({"param": as_pickled(entry.content)}, folder / f"{key}.pt")
        if name in optimizer.steps:  # PyTorch's Adam needs a tensor, and DeepSpeed's own take one too
            _save(as_pickled(step_as("float32", optimizer.steps[name])), folder / f"{STEP}.pt")
    (path / UNIVERSAL_POINTER).write_text(universal.tag)


def _model_state(universal: Universal) -> dict[Any, Any]:
    """A universal load takes the buffers from here, but the parameters from their own folders."""
    module = universal.module
    tensors: dict[str, Stored] = {name: own.content for name, own in module.items() if isinstance(own.content, Stored)}
    trained = set(universal.optimizer.parameters)
    holders = {tensors[name].identity: name for name in trained}
    others = [name for name in tensors if name not in trained]
    shapes = [
        {name: Call("torch.Size", (tensors[name].tensor.shape,)) for name in group.parameters}
        for group in universal.optimizer.groups
    ]
    state = {
        "module": {name: as_pickled(entry.content) for name, entry in module.items()},
        "buffer_names": [name for name in others if tensors[name].identity not in holders],
        "shared_params": {
            name: holders[tensors[name].identity] for name in others if tensors[name].identity in holders
        },
        "param_shapes": shapes,
        "optimizer": None,
        "lr_scheduler": pickled_tree(universal.scheduler) or None,
        "sparse_tensor_module_names": as_pickled(set()),
        "skipped_steps": 0,
        "global_steps": universal.step,
        "dp_world_size": 1,
        "mp_world_size": 1,
    }
    if universal.samples is not None:  # DeepSpeed otherwise works it out from its batch size
        state["global_samples"] = universal.samples
    return state | dict(pickled_tree(universal.client))


def _common_state(optimizer: Optimizer) -> dict[str, Any]:
    groups = [with_betas(group.settings) | {"params": [number]} for number, group in enumerate(optimizer.groups)]
    return {
        "ds_version": _LAYOUT_VERSION,
        "param_groups": as_pickled(groups),
        "param_group_param_names": [group.parameters for group in optimizer.groups],
    }


def _in_float32(weights: Stored) -> Tensor:
    tensor: Tensor = as_pickled(weights)
    if tensor.dtype not in _WIDENED:
        return tensor
    slabs = (cast(slab, tensor.dtype, "float32", weights.name) for slab in tensor.slabs)
    return tensor._replace(dtype="float32", slabs=slabs)


def _save(value: Any, path: Path) -> None:
    with open(path, "xb") as file:
        torch_save(value, file)
