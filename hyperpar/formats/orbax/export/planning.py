"""Plans an export to Orbax: arrange the source as a pytree, divide that into items, and keep what they can hold."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.flax.training_views import stored_step
from hyperpar.formats.guessed_models import notes_on_models
from hyperpar.formats.orbax.export.checking import has_dtype, storable
from hyperpar.formats.orbax.export.item_writing import Contents, as_json, write_checkpoint
from hyperpar.formats.orbax.export.layout import Layout, choose_layout
from hyperpar.formats.orbax.export.leaves import KEY_DATA, KEY_IMPL, Tensor, Tree, Value, Zeros, is_json, subtree
from hyperpar.formats.orbax.export.like import tree_like
from hyperpar.formats.orbax.export.one_tree import long_lists
from hyperpar.formats.orbax.export.optax_names import whole_number
from hyperpar.formats.orbax.export.optax_states import LIKE_REMEDY
from hyperpar.formats.orbax.export.own_tree import Arranged, own_tree
from hyperpar.formats.orbax.export.structure import Structure, is_foreign
from hyperpar.formats.orbax.export.writing import array_of, orbax_leaves
from hyperpar.formats.orbax.items import CUSTOM_METADATA, METRICS
from hyperpar.formats.orbax.source_names import SourceNames, describe_source
from hyperpar.formats.orbax.tree_metadata import SOURCE_FILE
from hyperpar.formats.pytree_outlines import Kind, name_of, outlines_of
from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata, StoredTensor, is_under, renamed
from hyperpar.state.names import some_names


def plan_orbax(request: ExportRequest) -> ExportPlan:
    reader = request.reader
    metadata = reader.metadata
    like = request.like
    model = metadata if like is None else like.metadata
    aside = _descriptions(metadata)
    step = _step_of(reader)
    if like is None:
        arranged = own_tree(reader, aside)
        arranged.notes += _notes_on_structure(metadata)
    else:
        arranged = tree_like(reader, aside, like, own_tree(like, _descriptions(model)), step)
        arranged.notes += notes_on_models(metadata)

    layout = choose_layout(model, arranged.tree, request.destination_name, step, is_like=like is not None)
    layout, trees = _items(metadata, arranged.tree, layout)
    written = layout.joined(trees)
    custom_metadata = {name: metadata.values[name] for name in aside if is_under(name, CUSTOM_METADATA)}
    metrics = {name: metadata.values[name] for name in aside if is_under(name, METRICS) and layout.items}
    carried = _carried(metadata, arranged, written) | {name: name for name in (*custom_metadata, *metrics)}
    check_dtypes(renamed(metadata, {name: name for name in carried}), has_dtype, "Orbax cannot hold")

    contents = Contents(layout, trees, _described(metadata, custom_metadata), _described(metadata, metrics))
    source_names = describe_source(reader, carried, arranged.absorbed, is_like_another=like is not None)
    return ExportPlan(
        tensors=_tensors(metadata, written),
        carried=carried,
        write=partial(_write, reader, contents, source_names),
        assets=request.assets,
        notes=[*arranged.notes, *layout.notes, *_notes_on_strings(contents), *_notes_on_long_lists(contents)],
    )


def _write(reader: Reader, contents: Contents, source_names: SourceNames, path: Path) -> None:
    write_checkpoint(reader, contents, path)
    (path / contents.layout.folder / SOURCE_FILE).write_bytes(msgspec.json.encode(source_names))


def _descriptions(metadata: Metadata) -> list[str]:
    """The values that Orbax kept beside the state."""
    optional = (name for name in metadata.values if name in metadata.optional and is_json(metadata.values[name]))
    is_from_orbax = "" in metadata.outlines
    return [name for name in optional if is_from_orbax and name.partition(".")[0] in (CUSTOM_METADATA, METRICS)]


def _described(metadata: Metadata, values: Mapping[str, Any]) -> Any:
    if not values:
        return None
    structure = Structure(metadata, outlines_of(metadata))
    return as_json({structure.path(name)[1:]: Value(value) for name, value in values.items()})


def _step_of(reader: Reader) -> int | None:
    if reader.metadata.step is not None:
        return reader.metadata.step
    step = whole_number(reader, "step")
    return stored_step(reader) if step is None else step


def _notes_on_structure(metadata: Metadata) -> list[str]:
    if metadata.format == "flax" and any(outline.is_list for outline in outlines_of(metadata).values()):
        return [f"Flax's msgpack does not tell a list from a dict with the keys 0 to N. For such a dict, {LIKE_REMEDY}"]
    if metadata.outlines or (metadata.containers and not is_foreign(metadata)):
        return []
    return [
        "the source does not record a JAX program's pytree, so the export is nested dicts under the source's names, "
        f"with no TrainState, boxes or NNX variables. For another structure, {LIKE_REMEDY}"
    ]


def _notes_on_strings(contents: Contents) -> list[str]:
    items = contents.layout.items
    names = [
        name_of(contents.layout.prefix_of(item) + path)
        for item, tree in contents.trees.items()
        if not items or items[item].kind is Kind.TREE
        for path, leaf in orbax_leaves(tree)
        if isinstance(leaf, Value) and isinstance(leaf.value, str)
    ]
    if not names:
        return []
    return [
        f"StandardCheckpointer takes no target with a string, as {some_names(names)} would be. Restore with "
        "PyTreeCheckpointer, or leave the strings out with --ignore"
    ]


def _notes_on_long_lists(contents: Contents) -> list[str]:
    names = [name_of(path) for path in long_lists(contents.layout, contents.trees)]
    if not names:
        return []
    return [f"these are too long for a pytree, so only a CheckpointManager restores them: {some_names(names)}"]


def _items(metadata: Metadata, tree: Tree, layout: Layout) -> tuple[Layout, dict[str, Tree]]:
    """The tree of each item that has something to hold."""
    if layout.items:
        whole = {name: subtree(tree, layout.prefix_of(name)) for name in layout.items}
        trees = {name: storable(metadata, own, layout.items[name].kind) for name, own in whole.items()}
    else:
        trees = {"": storable(metadata, tree, Kind.TREE)}
    trees = {name: own for name, own in trees.items() if own}
    if not trees:
        raise UnsupportedFormatError(f"Orbax can hold nothing of {metadata.location}; convert it to another format")
    return replace(layout, items={name: item for name, item in layout.items.items() if name in trees}), trees


def _carried(metadata: Metadata, arranged: Arranged, written: Tree) -> dict[str, str]:
    carried = {name: name for name in arranged.absorbed}
    for path, leaf in written.items():
        name = name_of(path)
        if isinstance(leaf, Tensor):
            carried.setdefault(leaf.name, name if leaf.key_impl is None else name + KEY_DATA)
        elif isinstance(leaf, Value) and leaf.name is not None:
            # A list is several leaves in Orbax, so only the source's own name finds it whole.
            carried[leaf.name] = name if type(leaf.value) in (bool, int, float, str) else leaf.name
    carried |= {alias: carried[name] for alias, name in arranged.aliases.items() if name in carried}
    for name, new_name in list(carried.items()):
        generator = name.removesuffix(KEY_DATA) + KEY_IMPL
        if name.endswith(KEY_DATA) and new_name.endswith(KEY_DATA) and isinstance(metadata.values.get(generator), str):
            carried.setdefault(generator, new_name.removesuffix(KEY_DATA) + KEY_IMPL)
    return {name: carried[name] for name in metadata.names if name in carried}


def _tensors(metadata: Metadata, written: Tree) -> dict[str, StoredTensor]:
    tensors = {}
    for path, leaf in written.items():
        is_array = not isinstance(leaf, Value) or hasattr(leaf.value, "shape")
        tensor = array_of(metadata, leaf) if is_array else None
        is_key = not isinstance(leaf, Zeros) and leaf.key_impl is not None
        if tensor is not None:
            tensors[name_of(path) + (KEY_DATA if is_key else "")] = tensor
    return tensors
