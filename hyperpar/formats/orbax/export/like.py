"""Fills the pytree of `--like`'s checkpoint with the source's data."""

import re
from collections.abc import Collection, Mapping

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.orbax.export.leaves import Leaf, Tensor, Tree, Value, is_empty, pieces, unboxed, unboxed_name
from hyperpar.formats.orbax.export.like_optimizers import OptimizerFiller
from hyperpar.formats.orbax.export.like_states import find_states
from hyperpar.formats.orbax.export.optax_names import steps_of
from hyperpar.formats.orbax.export.own_tree import Arranged, named_leaves
from hyperpar.formats.orbax.export.pairing import MODEL_KEYS, pair_names
from hyperpar.formats.orbax.export.structure import Structure
from hyperpar.formats.orbax.export.writing import array_of
from hyperpar.formats.pytree_outlines import PathKey, TreePath, name_of, outlines_of
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.saved_optimizers import SavedOptimizer, find_optimizers
from hyperpar.state.names import some_names

_GENERATOR_WORDS = re.compile(r"rng|key|seed", re.IGNORECASE)
_MAX_FILLED_BYTES = 1 << 20
_SHOWN_NAMES = 20


def tree_like(reader: Reader, aside: Collection[str], like: Reader, model: Arranged, step: int | None) -> Arranged:
    """Arranges the source as another checkpoint is.

    Args:
        reader: The source.
        aside: The source's names that are no part of its state.
        like: The other checkpoint.
        model: That checkpoint as a pytree.
        step: The source's step.

    Raises:
        MismatchError: If the source lacks a parameter or its moments, or has one in another shape.
    """
    optimizers = find_optimizers(reader.metadata)
    if find_optimizers(like.metadata) and not model.absorbed:
        raise MismatchError(
            f"{like.metadata.location} does not record the Optax chain of its optimizer; pass --like a checkpoint that "
            "the program has saved with Orbax, or with this release of hyperpar"
        )
    states = find_states(model.tree)
    of_optimizers = {path for path in model.tree if states.root_of(path) is not None}
    # An Optax state that the source holds as a pytree is paired by name, like any other.
    offered = _offered(reader, aside, optimizers)
    found = (path for path in of_optimizers if name_of(unboxed(path)) in offered and not is_empty(model.tree[path]))
    states = states.without(set(map(states.root_of, found)) if optimizers else states.roots)
    by_parameter = {path for path in of_optimizers if states.root_of(path) is not None}
    paths = {name_of(unboxed(path)): path for path in model.tree if path not in by_parameter}
    tensors = {name for name, path in paths.items() if isinstance(model.tree[path], Tensor)}
    models = {optimizer.model_prefix: True for optimizer in optimizers if optimizer.model_prefix}
    wanted = [name for name, path in paths.items() if not is_empty(model.tree[path]) or name in offered]
    pairing = pair_names(wanted, offered, tensors, models)

    # An empty node says nothing about which keys belong together, but it follows those that do.
    for name in paths.keys() - set(wanted):
        moved = (other + name.removeprefix(own) for own, other in pairing.prefixes if name.startswith(own))
        for other in moved:
            if other in offered and is_empty(offered[other]):
                pairing.sources[name] = other

    filler = _Filler(reader, like, model.tree, _update_count(reader, optimizers, step))
    for name, path in paths.items():
        source = offered[pairing.sources[name]] if name in pairing.sources else None
        filler.fill(path, source, may_come_from_like=path not in of_optimizers)
    filler.check()
    arranged = Arranged(filler.tree, [f"in --like's checkpoint, {note}" for note in model.notes])
    arranged.notes += [f"{_title(own)} is filled from {_title(other)}" for own, other in pairing.prefixes]
    if by_parameter:
        OptimizerFiller(reader, optimizers, like, model.tree, states, arranged, step).fill()
    arranged.notes += filler.notes()
    arranged.aliases = _aliases(reader, arranged.tree)
    return arranged


class _Filler:
    """Fills all that is not made from an optimizer's slots, and notes every problem for one error."""

    def __init__(self, reader: Reader, like: Reader, model: Tree, step: int | None) -> None:
        self._reader = reader
        self._like = like
        self._model = model
        self._step = step
        self._problems: list[str] = []
        self._from_like: list[str] = []
        self._from_step: list[str] = []
        self._other_dtypes: list[str] = []
        self.tree: Tree = {}

    def fill(self, path: TreePath, source: Leaf | None, *, may_come_from_like: bool) -> None:
        own = self._model[path]
        name = name_of(unboxed(path))
        if is_empty(own) and not isinstance(source, Value):
            self.tree[path] = Value(own.value if isinstance(own, Value) else None)
        elif source is not None:
            self._take(path, name, own, source)
        elif may_come_from_like and self._is_bookkeeping(path, own):
            self._take_from_like(path, name, own)
        else:
            self._problems.append(f"{name}: not in the source")

    def check(self) -> None:
        if self._problems:
            raise MismatchError(
                f"{self._reader.metadata.location} does not fit {self._like.metadata.location}:"
                f"{bullet_list(self._problems)}\nGive the source's tensors these names and shapes with rules, such as "
                "Rename and Transpose, or pass --like a checkpoint that has only what the source has"
            )

    def notes(self) -> list[str]:
        sentences = {
            "these are taken from --like's checkpoint, since the source lacks them": self._from_like,
            f"these continue from the source's step, {self._step}": self._from_step,
            "these keep another dtype than --like's, and Orbax will cast them to the target's": self._other_dtypes,
        }
        return [f"{text}: {some_names(names, _SHOWN_NAMES)}" for text, names in sentences.items() if names]

    def _take(self, path: TreePath, name: str, own: Leaf, source: Leaf) -> None:
        expected = array_of(self._like.metadata, own)
        found = array_of(self._reader.metadata, source)
        is_array = isinstance(own, Tensor) or isinstance(source, Tensor)
        if is_array and (expected is None or found is None or expected.shape != found.shape):
            self._problems.append(f"{name}: expected {expected or 'a plain value'}, found {found or 'a plain value'}")
        elif isinstance(own, Tensor) and isinstance(source, Tensor):
            self._other_dtypes += [name] if expected != found else []
            # A raw key has the bits of a typed one, and the program's own form counts.
            source = Tensor(source.name, own.key_impl and (source.key_impl or own.key_impl))
        self.tree[path] = source

    def _is_bookkeeping(self, path: TreePath, own: Leaf) -> bool:
        """Plain values, random keys and single numbers outside the model may come from the like. Weights never do."""
        if not isinstance(own, Tensor):
            return True
        tensor = self._like.metadata.tensors[own.name]
        is_generator = tensor.dtype == "uint32" and _GENERATOR_WORDS.search(name_of(path)) is not None
        if own.key_impl is not None or is_generator:
            return tensor.nbytes <= _MAX_FILLED_BYTES
        is_in_model = any(key.text in MODEL_KEYS for key in path) or path != unboxed(path)
        has_weights_beside = len(path) > 1 and "float" in tensor.dtype and self._has_tensors_beside(path)
        is_count = "int" in tensor.dtype and unboxed(path)[-1].text == "step"
        return not tensor.shape and (is_count or not (is_in_model or has_weights_beside))

    def _has_tensors_beside(self, path: TreePath) -> bool:
        tensors = self._like.metadata.tensors
        beside = (leaf for other, leaf in self._model.items() if other[:-1] == path[:-1])
        return any(isinstance(leaf, Tensor) and tensors[leaf.name].shape and not leaf.key_impl for leaf in beside)

    def _take_from_like(self, path: TreePath, name: str, own: Leaf) -> None:
        assert isinstance(own, Tensor | Value)
        value = read_tensor(self._like, own.name) if isinstance(own, Tensor) else own.value
        is_count = type(value) is int or (isinstance(own, Tensor) and not value.shape and value.dtype.kind in "iu")
        if is_count and unboxed(path)[-1] == PathKey("step") and self._step is not None:
            self.tree[path] = Value(value * 0 + self._step)
            self._from_step.append(name)
        else:
            self.tree[path] = Value(value, key_impl=own.key_impl)
            self._from_like.append(name)


def _offered(reader: Reader, aside: Collection[str], optimizers: list[SavedOptimizer]) -> dict[str, Leaf]:
    """The source's leaves without their boxes' keys. The items of a list are offered too, since Orbax names those."""
    metadata = reader.metadata
    entries = {
        name for own in optimizers for parameter in own.parameters.values() for name in parameter.entries.values()
    }
    leaves = named_leaves(reader, Structure(metadata, outlines_of(metadata)), {*aside, *entries})
    offered = {unboxed_name(name): leaf for name, leaf in leaves.items()}
    for name, leaf in list(offered.items()):
        if isinstance(leaf, Value):
            items = {name_of(path): Value(piece) for path, piece in pieces(leaf.value, (PathKey(name),))}
            offered = items | offered if len(items) > 1 or name not in items else offered
    return offered


def _update_count(reader: Reader, optimizers: list[SavedOptimizer], step: int | None) -> int | None:
    """A run may number its checkpoints by epoch, so the optimizers know better."""
    return max((count for own in optimizers for count in steps_of(reader, own, own.parameters)), default=step)


def _aliases(reader: Reader, tree: Tree) -> dict[str, str]:
    ties: Mapping[str, str] = reader.metadata.ties
    written = {leaf.name for leaf in tree.values() if isinstance(leaf, Tensor)}
    holders = {ties.get(name, name): name for name in sorted(written)}
    tied = (name for name in (*ties, *ties.values()) if name not in written and ties.get(name, name) in holders)
    return {name: holders[ties.get(name, name)] for name in tied}


def _title(prefix: str) -> str:
    return prefix.removesuffix(".") or "the top level"
