"""Leaves out the second names of tied tensors, where `"auto"` knows that a model's own files do."""

from collections.abc import Collection, Sequence

from hyperpar.checkpoint.saving.ignoring import without
from hyperpar.reshard.ties import find_ties
from hyperpar.state.leaves import Leaves


def without_aliases(leaves: Leaves, aliases: Sequence[str], ignored: Collection[str]) -> Leaves:
    """A name goes only if this rank stores the very same tensor under another, so no data is lost."""
    first_names = find_ties(leaves.tensors)
    names_by_tensor: dict[str, set[str]] = {}
    for alias, first in first_names.items():
        names_by_tensor.setdefault(first, {first}).add(alias)

    dropped: set[str] = set()
    for alias in aliases:
        other_names = names_by_tensor.get(first_names.get(alias, alias), set()) - dropped - {alias}
        if any(name not in ignored for name in other_names):
            dropped.add(alias)
    return without(leaves, dropped)
