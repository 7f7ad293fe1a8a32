"""Finds the names that stand for one and the same tensor."""

from collections.abc import Hashable, Mapping

from hyperpar.platform import TensorView


def find_ties(tensors: Mapping[str, TensorView]) -> dict[str, str]:
    """For each alias, the first name of its tensor."""
    identities = {view.identity for view in tensors.values()}
    if len(identities) == len(tensors):
        return {}

    first_names: dict[Hashable, str] = {}
    ties = {}
    for name, view in tensors.items():
        if view.identity is not None:
            first = first_names.setdefault((view.identity, view.shape, view.dtype, view.boxes), name)
            if first != name:
                ties[name] = first
    return ties
