"""Shows an export under the names of its source.

An export has Orbax's names, and Optax has no place for another optimizer's settings. A file beside the arrays records
the difference, so that the export still loads wherever its source did.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.files import Files
from hyperpar.formats.orbax.tree_metadata import SOURCE_FILE, read_json
from hyperpar.formats.pytree_outlines import Outline, outlines_of
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import RenamedReader, WithViews
from hyperpar.metadata import Container, Metadata, Origin, renamed
from hyperpar.platform import codec
from hyperpar.storage import Storage


class SourceNames(msgspec.Struct, omit_defaults=True):
    tensors: dict[str, str] = {}
    """For each of the source's names, the export's."""
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    containers: dict[str, list[Container]] = {}
    outlines: dict[str, str] = {}
    optional: list[str] = []
    step: int | None = None
    is_like_another: bool = False
    """Whether the export has the structure of another checkpoint, whose names then come first."""


def describe_source(
    source: Reader, carried: Mapping[str, str], counts: Collection[str], *, is_like_another: bool
) -> SourceNames:
    """Describes what is carried. Those of `counts` that are tensors are in no tree, so they are kept here as values."""
    kept = renamed(source.metadata, {name: name for name in carried})
    values = {**kept.values, **{name: read_tensor(source, name) for name in kept.tensors if name in counts}}
    return SourceNames(
        tensors={name: carried[name] for name in kept.tensors if name not in counts},
        values={name: codec.encode(value) for name, value in values.items()},
        origins={name: Origin(origin.path) for name, origin in kept.origins.items()},
        containers={name: list(own) for name, own in kept.containers.items() if own},
        outlines=dict(kept.outlines),
        optional=sorted(kept.optional),
        step=kept.step,
        is_like_another=is_like_another,
    )


def with_source_names(reader: Reader, storage: Storage) -> Reader:
    source = read_json(Files(storage), SOURCE_FILE, SourceNames)
    own = reader.metadata
    remedy = "copy the export again, or delete that file to read it under Orbax's names"
    absent = [name for name in source.tensors.values() if name not in own.tensors]
    if absent:
        raise DamagedError(f"{storage.path(SOURCE_FILE)} lists {absent[0]}, which the checkpoint lacks; {remedy}")
    try:
        values = {name: codec.decode(value) for name, value in source.values.items()}
    except InvalidValueError as error:
        raise DamagedError(f"{storage.path(SOURCE_FILE)} is damaged: {error}; {remedy}") from None

    metadata = replace(
        own,
        outlines=_with_own_items(source.outlines, own),
        tensors={name: own.tensors[stored] for name, stored in source.tensors.items()},
        values=values,
        origins=source.origins,
        containers=source.containers,
        optional=frozenset(source.optional),
        step=source.step if own.step is None else own.step,
    )
    as_source = RenamedReader(reader, source.tensors, metadata)
    first, second = (reader, as_source) if source.is_like_another else (as_source, reader)
    return WithViews(first, lambda: [second, *reader.other_views()])


def _with_own_items(source_outlines: dict[str, str], own: Metadata) -> dict[str, str]:
    """Whatever the source was, the export is divided into items as it lies there."""
    root = outlines_of(replace(own, outlines=source_outlines)).get("", Outline())
    own_root = outlines_of(own)[""]
    root.folder = own_root.folder
    root.items = own_root.items
    return source_outlines | {"": msgspec.json.encode(root).decode()}
