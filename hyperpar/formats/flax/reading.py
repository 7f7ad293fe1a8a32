"""Opens a file that `flax.serialization` wrote, or a model's directory that has its weights in such files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from hyperpar.formats.files import Files
from hyperpar.formats.flax.msgpack_file import EMPTY, is_msgpack_tree, read_leaves
from hyperpar.formats.flax.msgpack_leaves import add_leaf
from hyperpar.formats.flax.training_views import stored_step, training_views
from hyperpar.formats.optimizers import OPTAX
from hyperpar.formats.pytree_outlines import OutlineTable, PathKey
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import WithViews
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.formats.unread import unread_entries
from hyperpar.metadata import Origin
from hyperpar.storage import Storage

STEP_PREFIX = re.compile(r".*(checkpoint|ckpt|step|iter|iteration|epoch)s?[_-]?", re.IGNORECASE)
"""What comes before the number in a name that plainly is a step's."""

_NUMBERED = re.compile(r"(?P<prefix>|[^.].*?)(?P<step>\d{1,18})(\.msgpack)?", re.ASCII)
_WEIGHTS = ("flax_model.msgpack", "diffusion_flax_model.msgpack")
_INDEX = "flax_model.msgpack.index.json"
_SHARD = re.compile(r"flax_model-\d+-of-\d+\.msgpack")
_UNCHECKED = "Flax's msgpack has no checksums, so a changed value is not noticed"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def open_flax(storage: Storage, file: str | None) -> Reader | None:
    if file is None:
        return _open_model(storage)
    if not file.endswith(".msgpack") and not is_msgpack_tree(storage.open(file)):
        return None
    parsed = parse_name(file)
    is_step = parsed is not None and STEP_PREFIX.fullmatch(parsed[0]) is not None
    notes = [f"{file} is one shard of a model; give its directory for the whole"] if _SHARD.fullmatch(file) else []
    return open_files(storage, [file], storage.path(file), parsed[1] if parsed and is_step else None, notes=notes)


def parse_name(name: str) -> tuple[str, int] | None:
    """The prefix and the number of a name such as `checkpoint_100`."""
    match = _NUMBERED.fullmatch(name)
    return None if match is None else (match["prefix"], int(match["step"]))


def open_files(
    storage: Storage,
    names: Sequence[str],
    location: str,
    step: int | None,
    unread: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Reader:
    files = Files(storage)
    table = TileTable(location)
    outlines = OutlineTable()
    for file in names:
        for path, value in read_leaves(files.open(file)):
            keys = tuple(PathKey(str(key), kind == "list") for kind, key in path)
            outlines.add(keys, "Dict" if value is EMPTY else None)
            if value is EMPTY:
                continue
            name = ".".join(str(key) for _, key in path)
            add_leaf(table, name, value, file)
            if any(kind == "list" for kind, _ in path):
                table.origins[name] = Origin(list(path))
    reader = TiledReader(
        table,
        format="flax",
        optimizer_conventions=(OPTAX,),
        unchecked=_UNCHECKED,
        step=step,
        unread=unread,
        notes=notes,
    )
    reader.metadata = replace(reader.metadata, outlines=outlines.texts(reader.metadata.names))
    if step is None:
        reader.metadata = replace(reader.metadata, step=stored_step(reader))
    return WithViews(reader, partial(training_views, reader))


def _open_model(storage: Storage) -> Reader | None:
    names = storage.names()
    files = [name for name in _WEIGHTS if name in names][:1]
    if not files and _INDEX in names:
        files = sorted(set(Files(storage).json(_INDEX, _Index).weight_map.values()))
    if not files:
        return None
    return open_files(storage, files, storage.location, None, unread_entries(names, [*files, _INDEX]))
