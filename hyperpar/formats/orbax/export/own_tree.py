"""Arranges a checkpoint as the pytree that its own program would have given Orbax."""

from collections.abc import Collection
from dataclasses import dataclass, field

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.orbax.export.leaves import (
    BOX_KEY,
    KEY_DATA,
    KEY_IMPL,
    Leaf,
    Tensor,
    Tree,
    Value,
    is_empty,
    with_whole_lists,
)
from hyperpar.formats.orbax.export.optax_states import LIKE_REMEDY, OptaxBuilder
from hyperpar.formats.orbax.export.structure import Structure
from hyperpar.formats.pytree_outlines import Outline, PathKey, TreePath, outlines_of
from hyperpar.formats.reader import Reader
from hyperpar.formats.saved_optimizers import SavedOptimizer, find_optimizers
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.record import RECORD, STEP


@dataclass
class Arranged:
    tree: Tree
    notes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """For each tensor that the tree holds only under a name that it is tied to, that name."""
    absorbed: set[str] = field(default_factory=set)
    """The steps and records of the optimizers that have become Optax states."""


def own_tree(reader: Reader, left_aside: Collection[str] = ()) -> Arranged:
    """Arranges every name but those in `left_aside`."""
    metadata = reader.metadata
    outlines = outlines_of(metadata)
    structure = Structure(metadata, outlines)
    arranged = Arranged({}, aliases=_shared_variables(reader, structure))
    taken = {*left_aside, *arranged.aliases}
    states: Tree = {}
    for optimizer in find_optimizers(metadata):
        builder = OptaxBuilder(reader, structure, optimizer)
        state = builder.build(outlines.get(optimizer.name, Outline()).optax)
        arranged.notes += builder.notes
        if state is not None:
            root = structure.path(optimizer.name)
            state = state if structure.module_around(optimizer.name) is None else _as_within_module(state)
            states |= {root + path: leaf for path, leaf in state.items()}
            arranged.absorbed |= bookkeeping(optimizer, optimizer.parameters)
            taken |= {name for own in optimizer.parameters.values() for name in own.entries.values()}
            taken |= {leaf.name for leaf in state.values() if isinstance(leaf, Tensor)}

    for name, leaf in named_leaves(reader, structure, taken).items():
        if not (is_empty(leaf) and structure.is_dropped_by_nnx(name)):
            _add(arranged.tree, structure.path(name), leaf, name)
    arranged.tree |= states
    filled = {path[:depth] for path in arranged.tree for depth in range(len(path) + 1)}
    arranged.tree |= {path: Value(empty) for path, empty in structure.empty_nodes() if path not in filled}
    arranged.tree = with_whole_lists(arranged.tree)
    if structure.guessed_lists:
        lists = some_names([name or "the whole tree" for name in structure.guessed_lists])
        arranged.notes.append(f"the keys 0 to N are taken for a list in {lists}. If they are a dict's, {LIKE_REMEDY}")
    return arranged


def named_leaves(reader: Reader, structure: Structure, taken: Collection[str]) -> dict[str, Leaf]:
    """The tensors and values by name. The two parts of a random key are one leaf."""
    metadata = reader.metadata
    leaves: dict[str, Leaf] = {}
    generators = set()
    for name in metadata.tensors:
        key_name = name.removesuffix(KEY_DATA)
        if name != key_name and structure.is_random_key(key_name):
            generators.add(key_name + KEY_IMPL)
            if name not in taken:
                leaves[key_name] = Tensor(name, metadata.values[key_name + KEY_IMPL])
        elif name not in taken:
            leaves[name] = Tensor(name)
    for name, value in metadata.values.items():
        if name not in taken and name not in generators:
            leaves[name] = Value(value, name)
    return leaves


def bookkeeping(optimizer: SavedOptimizer, parameters: Collection[str]) -> set[str]:
    """The names of these parameters' steps and records."""
    entries = (optimizer.parameters[name].entries for name in parameters)
    return {own[key] for own in entries for key in (STEP, RECORD) if key in own}


def _add(tree: Tree, path: TreePath, leaf: Leaf, name: str) -> None:
    if tree.setdefault(path, leaf) is not leaf:
        raise UnsupportedFormatError(f"{name} and another name would be one leaf in Orbax; rename one with a rule")


def _as_within_module(state: Tree) -> Tree:
    """`nnx.state` has dicts for lists, and keeps an empty node only within a variable."""
    kept = {path: leaf for path, leaf in state.items() if not is_empty(leaf) or path[-1] == BOX_KEY}
    return {tuple(PathKey(key.text) for key in path): leaf for path, leaf in kept.items()}


def _shared_variables(reader: Reader, structure: Structure) -> dict[str, str]:
    """`nnx.state` lists a variable that a module holds twice only at the first of its paths."""
    ties = reader.metadata.ties
    groups: dict[tuple[str, str], list[str]] = {}
    for name in dict.fromkeys([*ties.values(), *ties]):
        module = structure.module_around(name)
        if module is not None and structure.is_variable(name.removesuffix(KEY_DATA)):
            groups.setdefault((module, ties.get(name, name)), []).append(name)
    firsts = {name: min(names, key=_as_nnx_sorts) for names in groups.values() for name in names}
    return {name: first for name, first in firsts.items() if name != first}


def _as_nnx_sorts(name: str) -> list[tuple[bool, int, str]]:
    """Numbers come first, in their own order."""
    return [(not key.isdecimal(), len(key) if key.isdecimal() else 0, key) for key in name.split(".")]
