"""Plans an export to MindSpore."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import msgspec

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.guessed_models import notes_on_models
from hyperpar.formats.mindspore.index import Index
from hyperpar.formats.mindspore.protobuf import TYPE_NAMES
from hyperpar.formats.mindspore_export.clashes import without_clashes
from hyperpar.formats.mindspore_export.contents import contents_of
from hyperpar.formats.mindspore_export.entries import Entry
from hyperpar.formats.mindspore_export.like import contents_like
from hyperpar.formats.mindspore_export.writing import HEADER_KEYS, write_ckpt, write_safetensors
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import Metadata
from hyperpar.platform import codec
from hyperpar.state.names import some_names

_CKPT = ".ckpt"
_SAFETENSORS = ".safetensors"


def plan_export(request: ExportRequest) -> ExportPlan:
    reader = request.reader
    metadata = reader.metadata
    is_safetensors = request.destination_name.endswith(_SAFETENSORS)
    contents = contents_of(reader) if request.like is None else contents_like(reader, request.like)
    contents = without_clashes(contents, HEADER_KEYS if is_safetensors else ())
    sources = {name: name for entry in contents.entries for name in entry.sources}
    check_dtypes(RenamedReader(reader, sources).metadata, TYPE_NAMES.__contains__, "MindSpore's files cannot hold")

    entries = [entry for entry in contents.entries if _has_place(entry, is_safetensors)]
    if not entries:
        raise UnsupportedFormatError(
            f"nothing of {metadata.location} has a place in MindSpore's file, and MindSpore refuses an empty one"
        )
    written = {name: entry.name for entry in entries for name in entry.sources}
    unplaced = [name for name in sources if name not in written]
    index = _index(metadata, written, {*unplaced, *contents.implied})
    return ExportPlan(
        tensors={entry.name: entry.tensor for entry in entries if _is_tensor(entry, metadata)},
        carried=written | {name: name for name in contents.implied},
        write=partial(write_safetensors if is_safetensors else write_ckpt, entries, index),
        notes=[*contents.notes, *notes_on_models(metadata), *_notes_on_file(request.destination_name, unplaced)],
    )


def _has_place(entry: Entry, is_safetensors: bool) -> bool:
    """MindSpore takes the shape [0] in a `.ckpt` for a scalar's, and gives that whatever is in memory."""
    if isinstance(entry.data, str):
        return not is_safetensors
    return is_safetensors or entry.tensor.shape != (0,)


def _is_tensor(entry: Entry, metadata: Metadata) -> bool:
    is_value = any(name in metadata.values for name in entry.sources)
    return not is_value and not isinstance(entry.data, str)


def _index(metadata: Metadata, written: Mapping[str, str], hidden: Collection[str]) -> bytes:
    """Empty if the file itself says it all, as when MindSpore wrote the source."""
    has_same_names = all(name == new_name for name, new_name in written.items())
    has_numbers = any(name in written and not isinstance(value, str) for name, value in metadata.values.items())
    if has_same_names and not has_numbers and not hidden:
        return b""
    tensors = {name: written[name] for name in metadata.tensors if name in written}
    values = {name: value for name, value in metadata.values.items() if name in written or name in hidden}
    index = Index(
        tensors=tensors,
        empty={name: tensor.dtype for name, tensor in metadata.tensors.items() if name in hidden},
        ties={alias: name for alias, name in metadata.ties.items() if alias in tensors and name in tensors},
        values={name: codec.encode(value) for name, value in values.items()},
        optional=sorted(name for name in metadata.optional if name in written or name in hidden),
        step=metadata.step,
    )
    return msgspec.json.encode(index)


def _notes_on_file(name: str, unplaced: Sequence[str]) -> list[str]:
    notes = []
    if name.endswith(_SAFETENSORS):
        notes.append('open it with load_checkpoint(path, format="safetensors")')
    elif not name.endswith(_CKPT):
        notes.append(f"load_checkpoint refuses a file whose name does not end in {_CKPT}; rename it to {name}{_CKPT}")
    if unplaced:
        what = "a text" if name.endswith(_SAFETENSORS) else "a tensor of shape [0]"
        other = _CKPT if name.endswith(_SAFETENSORS) else _SAFETENSORS
        notes.append(
            f"MindSpore cannot read {what} from such a file, so only hyperpar will find {some_names(unplaced)}. For "
            f"MindSpore to have them, give the destination the suffix {other}"
        )
    return notes
