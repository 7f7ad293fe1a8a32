"""Carries the names that a framework itself has for its tensors through a conversion's rules."""

from collections import Counter
from collections.abc import Mapping

from hyperpar.rules import Rules
from hyperpar.rules.mapping import map_leaves
from hyperpar.state.leaves import Leaves


def native_names_after(
    native_names: Mapping[str, str], leaves: Leaves, rules: Rules, writes_native_names: bool
) -> Mapping[str, str]:
    """A rule that renames a tensor changes its native name alike. Where that cannot be done, the tensor loses it.

    Args:
        native_names: By the names before the rules.
        leaves: What the rules apply to.
        rules: The rules.
        writes_native_names: Whether the export stores its tensors under those names. If so, a weight that a rule
            moves to another key loses its native name, which would hide the move.
    """
    if not native_names or not rules:
        return native_names
    mapped = map_leaves(leaves, rules).leaves
    uses = Counter(leaf.routes[0].state_name for leaf in mapped)
    moved = {}
    for leaf in mapped:
        old_name = leaf.routes[0].state_name
        if old_name not in native_names:
            continue
        may_change_key = leaf.link is not None or not writes_native_names
        native_name = _renamed_alike(native_names[old_name], old_name, leaf.name, may_change_key)
        is_one_of_several = uses[old_name] > 1 and leaf.name != old_name
        is_shared_with_others = is_one_of_several and native_name == native_names[old_name]
        if native_name is not None and not is_shared_with_others:
            moved[leaf.name] = native_name
    return moved


def _renamed_alike(native_name: str, old_name: str, new_name: str, may_change_key: bool) -> str | None:
    """If `model.fc.weight` becomes `model.head.weight`, then `fc.weight` becomes `head.weight`."""
    if new_name == old_name:
        return native_name
    native_parts = native_name.split(".")
    key = old_name.split(".")
    shared: list[str] = []
    while native_parts and key and native_parts[-1] == key[-1]:
        shared.insert(0, key.pop())
        native_parts.pop()

    new_parts = new_name.split(".")
    has_same_key = new_parts[: len(key)] == key and len(new_parts) > len(key)
    if shared and has_same_key:
        return ".".join([*native_parts, *new_parts[len(key) :]])
    ending = shared or key[-1:]
    has_same_ending = new_parts[-len(ending) :] == ending
    return native_name if has_same_ending and may_change_key else None
