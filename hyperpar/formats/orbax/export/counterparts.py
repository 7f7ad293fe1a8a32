"""Finds which of the source's optimizers an Optax state of `--like`'s checkpoint stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

from hyperpar.errors import MismatchError
from hyperpar.formats.orbax.export.leaves import Tensor, Tree, unboxed, unboxed_name
from hyperpar.formats.orbax.export.pairing import MODEL_KEYS, words
from hyperpar.formats.pytree_outlines import TreePath, name_of
from hyperpar.formats.reader import Reader
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.state.names import some_names


@dataclass(frozen=True)
class Counterpart:
    """What the source has for one of the like's states."""

    optimizer: SavedOptimizer
    parameters: dict[str, str]
    """The optimizer's name for each of the state's parameters that it has."""


def find_counterpart(
    reader: Reader, optimizers: Sequence[SavedOptimizer], tree: Tree, root: TreePath, names: Sequence[str]
) -> Counterpart:
    """Follows a state's parameters to the like's model, from there to the source's, and so to its optimizer."""
    ties = reader.metadata.ties
    sources = {name_of(unboxed(path)): leaf.name for path, leaf in tree.items() if isinstance(leaf, Tensor)}
    prefixes = [name.removesuffix(names[0]) for name in sources if f".{name}".endswith(f".{names[0]}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in sources for name in names)]
    root_name = name_of(root)

    def closeness(prefix: str) -> tuple[int, int, bool]:
        shared_keys = common_length(prefix.split("."), root_name.split("."))
        return shared_keys, len(words(prefix) & words(root_name)), prefix[:-1].rpartition(".")[2] in MODEL_KEYS

    model = max(prefixes, key=closeness, default=None)
    ranked = []
    for optimizer in optimizers:
        if model is None:  # the checkpoint has an optimizer without its model
            own_names = {unboxed_name(name): name for name in optimizer.parameters}
            found = {name: own_names[name] for name in names if name in own_names}
        else:
            full_names = {optimizer.model_prefix + name: name for name in optimizer.parameters}
            by_data = {ties.get(full, full): name for full, name in full_names.items()}
            pairs = ((name, sources[model + name]) for name in names)
            matches = {name: full_names.get(own) or by_data.get(ties.get(own, own)) for name, own in pairs}
            found = {name: match for name, match in matches.items() if match is not None}
        ranked.append(((len(found), len(words(optimizer.name) & words(root_name))), Counterpart(optimizer, found)))
    ranked.sort(key=lambda entry: entry[0], reverse=True)
    (best_fit, best), *others = ranked
    is_tied = bool(others) and others[0][0] == best_fit
    if not best.parameters or is_tied:
        raise MismatchError(
            f"expected one optimizer in the source for {some_names(list(names))}, which {root_name} trains, found "
            f"{'several' if best.parameters else 'none'}; give it that name with a Rename rule, or pass --like a "
            "checkpoint without it"
        )
    return best


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many keys two paths share at their start."""
    differing = (depth for depth, (own, other) in enumerate(zip(first, second, strict=False)) if own != other)
    return next(differing, min(len(first), len(second)))
