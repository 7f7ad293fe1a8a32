"""Decides whether an export is one pytree or has items, and where a `CheckpointManager` will look for it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hyperpar.errors import DamagedError
from hyperpar.formats.orbax.export.leaves import Leaf, Tree, Value, is_json, subtree
from hyperpar.formats.orbax.steps import parse_name
from hyperpar.formats.pytree_outlines import ItemOutline, Kind, Outline, PathKey, TreePath, outlines_of
from hyperpar.metadata import Metadata

_HANDLERS = "orbax.checkpoint._src.handlers."
STANDARD_HANDLER = _HANDLERS + "standard_checkpoint_handler.StandardCheckpointHandler"
JSON_HANDLER = _HANDLERS + "json_checkpoint_handler.JsonCheckpointHandler"

_DEFAULT_ITEM = "default"
_ITEM_NAME = re.compile(r"(?!(default|metrics)$)[A-Za-z][\w-]{0,200}", re.ASCII)
_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\0]{1,200}")
_RESTORE_ARGS = {Kind.TREE: "StandardRestore(...)", Kind.JSON: "JsonRestore()"}


@dataclass(frozen=True)
class Layout:
    items: dict[str, ItemOutline] = field(default_factory=dict)
    """Empty for one pytree."""
    folder: str = ""
    """The step's folder within the destination; empty if the destination itself is the checkpoint."""
    has_custom_metadata: bool = False
    """Whether the one pytree has some, apart from the checkpoint's."""
    notes: list[str] = field(default_factory=list)

    def prefix_of(self, item: str) -> TreePath:
        return (PathKey(item),) if item and self.items[item].has_prefix else ()

    def joined(self, trees: Mapping[str, Tree]) -> Tree:
        """The items' trees as one."""
        return {self.prefix_of(item) + path: leaf for item, tree in trees.items() for path, leaf in tree.items()}


def choose_layout(model: Metadata, tree: Tree, destination_name: str, step: int | None, *, is_like: bool) -> Layout:
    """Chooses the layout.

    Args:
        model: The checkpoint that the export takes its structure from.
        tree: What is to be written.
        destination_name: The last part of the destination.
        step: The source's step.
        is_like: Whether `model` was given with `--like`.
    """
    outline = outlines_of(model).get("", Outline())
    own_name = parse_name(outline.folder)
    new_name = parse_name(destination_name)
    usual_prefixes = ("", *(own_name[:1] if own_name else ()))
    new_step = new_name[1] if new_name is not None and new_name[0] in usual_prefixes else None
    is_one_tree = bool(outline.folder) and not outline.items
    stays_one_tree = is_one_tree and (is_like or own_name is not None)
    if stays_one_tree or (new_step is None and not outline.items):
        return Layout(has_custom_metadata=outline.has_custom_metadata)

    items = _recorded_items(model, outline, tree) if outline.items else _new_items(model, tree)
    notes = []
    folder = ""
    if new_step is None and own_name is not None:
        digits = outline.folder.removeprefix(own_name[0])
        folder = own_name[0] + str(step or 0).zfill(len(digits) if digits.startswith("0") else 1)
        notes.append(f"the export is a CheckpointManager's directory, with the step {folder}")
        notes += ["the source has no step, so it is written as step 0"] if step is None else []
    elif new_step is not None and step is not None and new_step != step:
        notes.append(f"the source is at step {step}, but a CheckpointManager will take the export for step {new_step}")
    if not outline.items:
        notes.append(f"the export is a step of a CheckpointManager; restore it with args={_restore_args(items)}")
    return Layout(items, folder, notes=notes)


def _recorded_items(model: Metadata, outline: Outline, tree: Tree) -> dict[str, ItemOutline]:
    """Rules may have renamed an item, or taken it away."""
    for name, item in outline.items.items():
        if not all(map(_FILE_NAME.fullmatch, (name, item.file or name))):
            raise DamagedError(f"{model.location} refers to the item {name!r}, which is outside its directory")
    if any(not item.has_prefix for item in outline.items.values()):
        return outline.items
    keys = _top_keys(tree)
    if not all(key in outline.items or _ITEM_NAME.fullmatch(key) for key in keys):
        return _one_item()
    items = {key: outline.items.get(key) or _new_item(subtree(tree, (PathKey(key),)).values()) for key in keys}
    is_bare_array = any(items[path[0].text].kind is Kind.TREE and len(path) == 1 for path in _arrays(tree))
    return _one_item() if is_bare_array else items


def _new_items(model: Metadata, tree: Tree) -> dict[str, ItemOutline]:
    """A dict of objects and JSON, such as `{"state": train_state, "meta": {...}}`, has an item for each."""
    keys = _top_keys(tree)
    root = model.containers.get("")
    is_dict = not root or (root[0].kind == "dict" and root[0].type_name is None)
    has_bare_leaf = any(len(path) < 2 and not _is_collection(leaf) for path, leaf in tree.items())
    if not is_dict or has_bare_leaf or not all(map(_ITEM_NAME.fullmatch, keys)):
        return _one_item()
    items = {key: _new_item(subtree(tree, (PathKey(key),)).values()) for key in keys}
    has_object = any(own[0].type_name for key in keys if (own := model.containers.get(key)))
    has_json = any(item.kind is Kind.JSON for item in items.values())
    return items if has_object or has_json else _one_item()


def _new_item(leaves: Iterable[Leaf]) -> ItemOutline:
    own = list(leaves)
    values = [leaf for leaf in own if isinstance(leaf, Value) and is_json(leaf.value)]
    is_stateless_optimizer = all(leaf.name is None and leaf.value is None for leaf in values)
    if len(values) == len(own) and not is_stateless_optimizer:
        return ItemOutline(Kind.JSON, JSON_HANDLER)
    return ItemOutline(Kind.TREE, STANDARD_HANDLER)


def _one_item() -> dict[str, ItemOutline]:
    return {_DEFAULT_ITEM: ItemOutline(Kind.TREE, STANDARD_HANDLER, has_prefix=False)}


def _top_keys(tree: Tree) -> list[str]:
    return list(dict.fromkeys(path[0].text for path in tree if path))


def _arrays(tree: Tree) -> Tree:
    return {path: leaf for path, leaf in tree.items() if not isinstance(leaf, Value)}


def _is_collection(leaf: Leaf) -> bool:
    return isinstance(leaf, Value) and isinstance(leaf.value, dict | list | tuple)


def _restore_args(items: dict[str, ItemOutline]) -> str:
    if _DEFAULT_ITEM in items:
        return _RESTORE_ARGS[Kind.TREE]
    return f"Composite({', '.join(f'{name}={_RESTORE_ARGS[item.kind]}' for name, item in items.items())})"
