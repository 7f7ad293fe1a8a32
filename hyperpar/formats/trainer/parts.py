"""Finds the weights and the optimizer in a `checkpoint-N`. Where they are depends on how the Trainer was run."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from hyperpar.formats.huggingface.reading import ModelWeights, open_model_weights
from hyperpar.formats.moving import moved_names
from hyperpar.formats.peft.names import names_in_model
from hyperpar.formats.peft.reading import open_adapters
from hyperpar.formats.pytorch.dcp_reading import open_dcp
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.tiles import TiledReader
from hyperpar.formats.trainer.module_order import Family

OPTIMIZER_ENTRIES = ("optimizer.pt", "optimizer.bin", "optimizer_0")
"""Without FSDP; with it and a full state; with it and a sharded state."""
FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")
_USUAL_WEIGHTS = ("model.", "model-", "pytorch_model.", "pytorch_model-", "adapter_model.")


class Part(NamedTuple):
    reader: TiledReader
    key: str
    """Where the reader has it. It is empty if the reader has nothing else."""
    entries: Sequence[str]
    """The entries of the directory that it is read from."""


def find_weights(files: Files, names: Sequence[str]) -> Part:
    """FSDP's own copy comes first, since it has the optimizer's names and the dtype that was trained."""
    found = _first_part(files, names, FSDP_WEIGHTS, "model")
    if found is not None:
        return found
    found = _part(_open_usual_weights(files, names) or open_adapters(files, names))
    if found is None:
        raise DamagedError(
            f"{files.storage.location} has no weights: expected model.safetensors, its shards, or an adapter. Copy "
            "them again. If each rank saved its own file, have the Trainer save a full or a sharded state_dict"
        )
    return found


def find_published_weights(files: Files, names: Sequence[str]) -> Part | None:
    """Those that `from_pretrained` would load."""
    return _part(open_adapters(files, names) or _open_usual_weights(files, names))


def _open_usual_weights(files: Files, names: Sequence[str]) -> ModelWeights | None:
    return open_model_weights(files, [name for name in names if name.startswith(_USUAL_WEIGHTS)])


def _part(opened: ModelWeights | None) -> Part | None:
    return None if opened is None else Part(opened.reader, "", opened.entries)


def find_optimizer(files: Files, names: Sequence[str]) -> Part | None:
    return _first_part(files, names, OPTIMIZER_ENTRIES, "optimizer")


def weight_names(weights: Part, files: Files, names: Sequence[str]) -> dict[str, str]:
    """For each name that the model has, the reader's."""
    stored_names = moved_names(weights.reader.metadata.names, weights.key, "")
    if ADAPTER_CONFIG not in names:
        return stored_names
    in_model = names_in_model(stored_names, files.python_json(ADAPTER_CONFIG))
    return {name: stored_names[in_file] for name, in_file in in_model.items()}


def model_family(files: Files, names: Sequence[str]) -> Family:
    """It is unknown without a config, and for a model with code of its own, which may build it in any order."""
    config = files.python_json(CONFIG) if CONFIG in names else {}
    if not config or config.get("auto_map"):
        return Family()
    release = ".".join(str(config.get("transformers_version")).split(".")[:2])
    return Family(str(config.get("model_type")), release)


def open_part_file(files: Files, name: str) -> TiledReader:
    reader = open_torch_file(files, name)
    if reader is None:
        raise DamagedError(f"{files.storage.path(name)} is not what torch.save writes; copy it again")
    return reader


def _first_part(files: Files, names: Sequence[str], entries: Sequence[str], sharded_key: str) -> Part | None:
    entry = next((entry for entry in entries if entry in names), None)
    if entry is None:
        return None
    if "." in entry:
        return Part(open_part_file(files, entry), "", [entry])
    reader = open_dcp(files.storage.child(entry), None)
    if not isinstance(reader, TiledReader):
        raise DamagedError(f"{files.storage.path(entry)} has none of DCP's files; copy it again")
    return Part(reader, sharded_key, [entry])
