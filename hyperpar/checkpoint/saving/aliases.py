"""Leaves out the second names of tied tensors, where `"auto"` knows that a model's own files do."""

from collections.abc import Collection, Mapping, Sequence

from hyperpar.checkpoint.saving.ignoring import without
from hyperpar.reshard.ties import find_ties
from hyperpar.state.leaves import Leaves


def without_aliases(leaves: Leaves, aliases: Sequence[str], ignored: Collection[str]) -> Leaves:
    return without(leaves, needless_aliases(find_ties(leaves.tensors), aliases, ignored))


def needless_aliases(first_names: Mapping[str, str], aliases: Sequence[str], ignored: Collection[str] = ()) -> set[str]:
    """A name goes only if the very same tensor is stored under another, so no data is lost.

    Args:
        first_names: For each later name of a tied tensor, its first.
        aliases: The names that may go, in order.
        ignored: The names that are not stored anyway.
    """
    names_by_tensor: dict[str, set[str]] = {}
    for alias, first in first_names.items():
        names_by_tensor.setdefault(first, {first}).add(alias)

    dropped: set[str] = set()
    for alias in aliases:
        other_names = names_by_tensor.get(first_names.get(alias, alias), set()) - dropped - {alias}
        if any(name not in ignored for name in other_names):
            dropped.add(alias)
    return dropped
