"""One file of a checkpoint, given alone. It opens as any `torch.save` file does, unless that would mislead."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperpar.errors import HyperparError, UnsupportedFormatError
from hyperpar.formats.deepspeed.contents import (
    configured_stage,
    has_experts,
    has_tensor_slices,
    is_pipeline,
    read_lone_contents,
    uses_zero,
)
from hyperpar.formats.deepspeed.tag_files import (
    MODEL_SUFFIX,
    OPTIMIZER_SUFFIX,
    TagFiles,
    is_expert_file,
    is_layer_file,
)
from hyperpar.formats.deepspeed.views import NO_CRCS, run_reader
from hyperpar.formats.deepspeed.zero import is_zero_file
from hyperpar.formats.huggingface.reading import has_weights_of_its_own, open_weights
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.formats.unread import unread_entries
from hyperpar.storage import Storage

_SUFFIXES = (MODEL_SUFFIX, OPTIMIZER_SUFFIX)


def open_lone_file(storage: Storage, file: str, unread: Sequence[str] = ()) -> TiledReader | None:
    """Shows a file under DeepSpeed's own names. It returns None for a file that is not DeepSpeed's.

    Raises:
        UnsupportedFormatError: If the file has only placeholders, or flat slices.
    """
    if not file.endswith(_SUFFIXES):
        return None
    tag = TagFiles(storage, [file])
    state = tag.parse(file)
    path = storage.path(file)
    with as_damage(path):
        _check_means_something(storage, file, state)
        is_model_file = isinstance(state, Mapping) and {"module", "global_steps"} <= state.keys()
        if not is_model_file and not is_layer_file(file) and not is_expert_file(file):
            return None
        part = _part_of_model(file, state)
        if part is not None:
            notes = [f"{path} has only {part} of a DeepSpeed checkpoint, and not the whole model"]
        elif uses_zero(state):
            notes = [f"{path} has neither the optimizer's state nor the master weights; for those, give its directory"]
        else:
            notes = []

    def under_run_names() -> list[Reader]:
        try:
            with as_damage(path):
                run = run_reader(tag, read_lone_contents(file, state), unread, notes, lambda: None)
        except HyperparError:  # the user's `client_state` may have replaced any of DeepSpeed's entries
            return []
        return [run, *run.other_views()]

    table = TileTable(path)
    add_subtree(table, "", state, file)
    return TiledReader(
        table,
        format="torch",
        optimizer_conventions=[TORCH],
        unchecked=None if tag.has_checksums else NO_CRCS,
        unread=unread,
        notes=notes,
        other_views=under_run_names if part is None else tuple,
    )


def as_lone_file(tag: TagFiles, notes: Sequence[str] = ()) -> TiledReader | None:
    """A tag's directory as the one model in it, under that file's own names. It is None if there is no such file."""
    if not has_weights_of_its_own(tag.names):
        return None
    own_files = [name for name in tag.names if name.endswith(_SUFFIXES) and not name.startswith(".")]
    # An export, such as the output of zero_to_fp32, is preferred to any `.pt` file.
    has_export = any(name.endswith((".safetensors", ".bin", ".index.json")) for name in tag.names)
    try:
        if has_export:
            reader = open_weights(tag.storage, None)
        else:
            reader = open_lone_file(tag.storage, own_files[0], unread_entries(tag.names, own_files))
    except HyperparError:
        return None
    if not isinstance(reader, TiledReader):
        return None
    unread = dict.fromkeys([*reader.metadata.unread, *(own_files if has_export else ())])
    reader.metadata = replace(reader.metadata, unread=tuple(unread), notes=(*reader.metadata.notes, *notes))
    return reader


def _check_means_something(storage: Storage, file: str, state: Any) -> None:
    if not isinstance(state, Mapping):
        return
    is_stage_3 = "zero_pp_rank_" in file or configured_stage(state) == 3
    if is_zero_file(state):
        contents = "one rank's flat slice of the weights and the optimizer's state"
    elif is_stage_3 and "module" in state:
        contents = "placeholders in place of the parameters, as every model file of ZeRO stage 3 does"
    else:
        return
    raise UnsupportedFormatError(
        f"{storage.path(file)} holds only {contents}. Give the directory that has all the ranks' files: "
        f"{storage.location}"
    )


def _part_of_model(file: str, state: Any) -> str | None:
    if is_layer_file(file):
        return "one layer"
    if is_expert_file(file):
        return "one rank's part of the experts"
    if is_pipeline(state):
        return "one pipeline stage's part"
    if has_tensor_slices(state):
        return "one tensor-parallel rank's slices"
    return "what is outside the experts" if has_experts(state) else None
