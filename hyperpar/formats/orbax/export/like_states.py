"""Finds the Optax states in a pytree by their fields, since Orbax records no classes."""

from collections.abc import Collection
from dataclasses import dataclass

from hyperpar.formats.orbax.export.leaves import Tree, is_empty, unboxed
from hyperpar.formats.orbax.export.optax_names import slots_of_state
from hyperpar.formats.orbax.export.pairing import MODEL_KEYS
from hyperpar.formats.pytree_outlines import PathKey, TreePath, name_of

_INNER_KEYS = ("inner_state", "inner_states", "inner_opt_state")
_OPTIMIZER_KEY = "opt_state"
_NNX_OPTIMIZER = {_OPTIMIZER_KEY, "step"}


@dataclass(frozen=True)
class States:
    slots: dict[TreePath, list[dict[str, str]]]
    """For each state that has something for every parameter, the slots that its fields may stand for."""
    roots: frozenset[TreePath]
    """The optimizers, which are the chains and wrappers around those states."""

    def root_of(self, path: TreePath) -> TreePath | None:
        return next((path[:depth] for depth in range(len(path) + 1) if path[:depth] in self.roots), None)

    def without(self, roots: Collection[TreePath | None]) -> "States":
        slots = {state: own for state, own in self.slots.items() if self.root_of(state) not in roots}
        return States(slots, frozenset(root for root in self.roots if self.root_of(root) not in roots))

    def state_of(self, path: TreePath) -> TreePath | None:
        """The state in one of whose trees of slots the leaf is."""
        for depth in range(len(path)):
            if path[:depth] in self.slots and path[depth].text in self.slots[path[:depth]][0]:
                return path[:depth]
        return None


def find_states(tree: Tree) -> States:
    fields: dict[TreePath, set[str]] = {}
    for path in tree:
        for depth, key in enumerate(path):
            fields.setdefault(path[:depth], set()).add(key.text)
    candidates = {node: found for node, keys in fields.items() if (found := slots_of_state(frozenset(keys)))}
    is_in_model = {node: any(key.text in MODEL_KEYS for key in node[-1:]) for node in candidates}
    slots = {node: found for node, found in candidates.items() if not is_in_model[node] and _is_chained(node, fields)}
    within_slots = States(slots, frozenset())
    slots = {node: found for node, found in slots.items() if within_slots.state_of(node) is None}
    roots = {_root(node, fields, _model_keys(node, slots[node], fields)) for node in slots}
    # A chain without slots may still count, as plain SGD with a schedule does.
    roots |= {_root(node, fields, None) for node in fields if node and node[-1].text == _OPTIMIZER_KEY}
    return States(slots, frozenset(roots))


def parameter_name(state: TreePath, path: TreePath) -> str:
    """Of the parameter that a leaf within a state's slots is for."""
    return name_of(unboxed(path[len(state) + 1 :]))


def parameters_of(tree: Tree, states: States) -> dict[TreePath, list[str]]:
    """The parameters that each state has slots for."""
    names: dict[TreePath, dict[str, None]] = {state: {} for state in states.slots}
    for path, leaf in tree.items():
        state = states.state_of(path)
        if state is not None and not is_empty(leaf):
            names[state][parameter_name(state, path)] = None
    return {state: list(own) for state, own in names.items()}


def _is_chained(node: TreePath, fields: dict[TreePath, set[str]]) -> bool:
    """A layer may have a parameter called `nu` or `trace`. A state counts, or is in a chain or a wrapper."""
    has_count = not fields[node].isdisjoint(("count", "mini_step"))
    is_named = any("opt" in key.text.lower() or key.text in ("tx", *_INNER_KEYS) for key in node)
    return has_count or is_named


def _model_keys(state: TreePath, slots: list[dict[str, str]], fields: dict[TreePath, set[str]]) -> set[str] | None:
    return fields.get((*state, PathKey(next(iter(slots[0])))))


def _root(node: TreePath, fields: dict[TreePath, set[str]], model_keys: set[str] | None) -> TreePath:
    """Goes out through chains and wrappers. A tuple such as `(params, opt_state)` is no chain."""
    while node:
        key = node[-1].text
        siblings = ((*node[:-1], node[-1]._replace(text=other)) for other in fields[node[:-1]] - {key})
        if key.isdecimal() and model_keys is not None and model_keys in map(fields.get, siblings):
            break
        is_group = len(node) > 1 and node[-2].text == "inner_states"
        is_in_nnx_optimizer = key == _OPTIMIZER_KEY and fields[node[:-1]] == _NNX_OPTIMIZER
        if not (key.isdecimal() or key in _INNER_KEYS or is_group or is_in_nnx_optimizer):
            break
        node = node[:-1]
    return node
