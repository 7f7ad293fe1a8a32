"""Opens one Orbax checkpoint, which is a pytree or has a folder for each of its items."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.flax.training_views import stored_step, training_views
from hyperpar.formats.orbax.items import (
    CUSTOM_METADATA,
    JSON_FILE,
    METRICS,
    Item,
    add_item,
    add_optional_json,
    find_item,
)
from hyperpar.formats.orbax.reader import OrbaxReader, OrbaxTable
from hyperpar.formats.orbax.source_names import with_source_names
from hyperpar.formats.orbax.tree_metadata import (
    CHECKPOINT_FILE,
    COMMIT_FILE,
    SOURCE_FILE,
    TREE_FILE,
    CheckpointMetadata,
    index_files,
    read_json,
)
from hyperpar.formats.orbax.trees import Tree, is_tree
from hyperpar.formats.pytree_outlines import Kind
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader, WithViews
from hyperpar.formats.unread import unread_entries
from hyperpar.metadata import renamed
from hyperpar.storage import Storage

_ARRAY_KEY = "checkpoint"
_MERSENNE_TWISTER = "MT19937"
_LEGACY_GENERATOR_KEYS = ("bit_generator", "state.key", "state.pos", "has_gauss", "gauss")


def read_description(storage: Storage, names: Sequence[str]) -> CheckpointMetadata | None:
    """None for an item's own folder, and for a checkpoint from an early release."""
    return read_json(Files(storage), CHECKPOINT_FILE, CheckpointMetadata) if CHECKPOINT_FILE in names else None


def open_finished(
    storage: Storage,
    names: Sequence[str],
    description: CheckpointMetadata | None,
    step: int | None,
    notes: Sequence[str] = (),
    unread: Sequence[str] = (),
) -> Reader:
    """Opens a checkpoint whose save is known to have finished."""
    table = OrbaxTable(storage.location)
    table.notes += notes
    table.unread += unread
    description = description or CheckpointMetadata()
    items: list[Item] = []
    if is_tree(storage, names):
        tree = Tree(storage, names)
        tree.add_to(table, None)
        table.unread += tree.unread("")
        add_optional_json(table, [CUSTOM_METADATA], tree.metadata.custom_metadata)
        table.outlines.has_custom_metadata = bool(tree.metadata.custom_metadata)
    else:
        items = _add_items(table, storage, names, description)
    add_optional_json(table, [CUSTOM_METADATA], description.custom_metadata)
    table.outlines.folder = storage.location.rstrip("/").rpartition("/")[2]
    reader = OrbaxReader(table, step)
    if step is None:
        reader.metadata = replace(reader.metadata, step=stored_step(reader))
    with_views = WithViews(reader, partial(_other_views, reader, items))
    return with_source_names(with_views, storage) if SOURCE_FILE in names else with_views


def _add_items(table: OrbaxTable, storage: Storage, names: Sequence[str], described: CheckpointMetadata) -> list[Item]:
    """Returns those that the user chose, and that are read."""
    handlers = described.item_handlers if isinstance(described.item_handlers, dict) else {}
    for name in handlers:
        if name in ("", "..") or "/" in name:
            raise DamagedError(f"{storage.location} refers to {name!r}, which is outside its directory")
    own_files = (CHECKPOINT_FILE, COMMIT_FILE, SOURCE_FILE, *index_files(names))
    entries = [name for name in names if name not in own_files and not name.startswith(".")]
    found = [find_item(storage, name, str(handlers.get(name) or "")) for name in dict.fromkeys([*entries, *handlers])]
    items = [item for item in found if item.kind not in (Kind.UNKNOWN, Kind.METRICS)]
    if not items:
        raise DamagedError(f"{storage.location} has no {TREE_FILE}, and no item that can be read; copy it again")

    unknown = [item.name for item in found if item.kind is Kind.UNKNOWN]
    table.unread += [f"the item {name}" for name in unknown if name in handlers]
    table.unread += unread_entries(unknown, handlers)
    for item in items:
        add_item(table, item, has_prefix=not _is_unnamed(items))
    for item in found:
        if item.kind is Kind.METRICS:
            add_optional_json(table, [METRICS], read_json(Files(item.storage), METRICS, object))
    return items


def _is_unnamed(items: Sequence[Item]) -> bool:
    """Whether the user saved one pytree, for which Orbax then chose a name."""
    if len(items) != 1 or items[0].kind is not Kind.TREE:
        return False
    (item,) = items
    return item.name == "default" or (".v1." in item.handler and item.name in ("pytree", "state"))


def _other_views(reader: Reader, items: Sequence[Item]) -> list[Reader]:
    views = [reader, *_views_of_prefixes(reader, items), *training_views(reader)]
    generators = [item.name for item in items if item.kind is Kind.KEY]
    for_generators = [_with_generator_names(view, generators) for view in views]
    return [*views[1:], *(view for view in for_generators if view is not None)]


def _views_of_prefixes(reader: Reader, items: Sequence[Item]) -> list[Reader]:
    """The first release read only pytrees and JSON, showed a lone one without its name, and took an array for one."""
    metadata = reader.metadata
    if _is_unnamed(items):
        prefix = f"{items[0].name}."
        named = {name if name in metadata.optional else prefix + name: name for name in metadata.names}
        return [RenamedReader(reader, named)]

    arrays = {item.name for item in items if item.kind is Kind.ARRAY}
    shown = {f"{name}.{_ARRAY_KEY}" if name in arrays else name: name for name in metadata.names}
    known = [item for item in items if TREE_FILE in item.entries or JSON_FILE in item.entries]
    if len(known) != 1 or known[0].kind is Kind.JSON:
        return [RenamedReader(reader, shown)] if arrays else []
    prefix = f"{known[0].name}."
    bare = {name.removeprefix(prefix): stored for name, stored in shown.items() if name.startswith(prefix)}
    unread = [*metadata.unread, *(f"the item {item.name}" for item in items if item is not known[0])]
    return [RenamedReader(reader, bare, replace(renamed(metadata, bare), unread=unread))]


def _with_generator_names(view: Reader, items: Sequence[str]) -> Reader | None:
    """Orbax has what a NumPy generator's `get_state` gave. This has the names of the generator itself in a state."""
    values = view.metadata.values
    new_names: dict[str, str] = {}
    for item in items:
        algorithm = values.get(f"{item}.bit_generator")
        if isinstance(algorithm, str):
            own = [name for name in view.metadata.names if name.startswith(f"{item}.")]
            new_names |= {name: f"{item}.{algorithm}{name.removeprefix(item)}" for name in own}
        elif values.get(f"{item}.0") == _MERSENNE_TWISTER:
            for index, key in enumerate(_LEGACY_GENERATOR_KEYS):
                new_names[f"{item}.{index}"] = f"{item}.{_MERSENNE_TWISTER}.{key}"
    if not new_names:
        return None
    return RenamedReader(view, {new_names.get(name, name): name for name in view.metadata.names})
