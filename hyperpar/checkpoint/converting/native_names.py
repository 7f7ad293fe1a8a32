"""Carries the names that a framework itself has for its tensors through a conversion's rules."""

from collections import Counter
from collections.abc import Mapping

from hyperpar.rules import Rules
from hyperpar.rules.mapping import map_leaves
from hyperpar.state.leaves import Leaves


def native_names_after(native_names: Mapping[str, str], leaves: Leaves, rules: Rules) -> Mapping[str, str]:
    """A rule that changes a tensor keeps its native name, and one that renames it changes that name alike."""
    if not native_names or not rules:
        return native_names
    mapped = map_leaves(leaves, rules).leaves
    uses = Counter(leaf.routes[0].state_name for leaf in mapped)
    moved = {}
    for leaf in mapped:
        old_name = leaf.routes[0].state_name
        if old_name in native_names:
            native_name = _renamed_alike(native_names[old_name], old_name, leaf.name)
            is_one_of_several = uses[old_name] > 1 and leaf.name != old_name
            if not is_one_of_several or native_name != native_names[old_name]:
                moved[leaf.name] = native_name
    return moved


def _renamed_alike(native_name: str, old_name: str, new_name: str) -> str:
    """If `model.fc.weight` becomes `model.head.weight`, then `fc.weight` becomes `head.weight`."""
    native_parts = native_name.split(".")
    old_parts = old_name.split(".")
    shared: list[str] = []
    while native_parts and old_parts and native_parts[-1] == old_parts[-1]:
        shared.insert(0, old_parts.pop())
        native_parts.pop()

    new_parts = new_name.split(".")
    has_same_key = new_parts[: len(old_parts)] == old_parts and len(new_parts) > len(old_parts)
    if not shared or not has_same_key:
        return native_name
    return ".".join([*native_parts, *new_parts[len(old_parts) :]])
