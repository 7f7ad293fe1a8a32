"""Linen keeps a layer's variables in separate collections, such as `params` and `batch_stats`. PyTorch has one tree."""

from collections.abc import Collection, Iterator

from hyperpar.checkpoint.rules import Rename, Rule, RuleRequest
from hyperpar_layers.names import below, child_of, parent_of

PARAMETERS = "params"
STATISTICS = "batch_stats"
_COLLECTIONS = frozenset({PARAMETERS, STATISTICS, "cache", "constants", "intermediates", "params_axes"})


class Collections:
    """The collections that some modules are in.

    `params` is also a training state's key for its model, and then it stays. It is taken for a collection if there are
    only other collections beside it.
    """

    def __init__(self, request: RuleRequest, modules: Collection[str]) -> None:
        self._request = request
        self._modules = modules
        self._parameters = _named(PARAMETERS, modules)
        self._statistics = _named(STATISTICS, modules)

    def choices(self) -> list[tuple[Rule, ...]]:
        """The lists of rules that a checkpoint may call for. A save takes the first."""
        if not self._parameters and not self._statistics:
            return [()]
        handled = self._handled_by_user()
        merging = [Rename(f"^{name}", self._home_of(name)) for name in self._statistics if name not in handled]
        handled_parents = set(map(parent_of, handled))
        # The longer of two nested names goes first, while it still has the other at its start.
        free = [name for name in reversed(self._parameters) if parent_of(name) not in handled_parents]
        dropping = {name: Rename(f"^{name}", parent_of(name)) for name in free}
        usual = [rule for name, rule in dropping.items() if self._is_among_collections(name)]
        choices = [(*merging, *usual), tuple(merging), (*merging, *dropping.values()), ()]
        return list(dict.fromkeys(choices))

    def _handled_by_user(self) -> set[str]:
        """The collections that the user's later rules rename."""
        trials = self._request.trace_rules(())
        handled = set()
        for collection in (*self._parameters, *self._statistics):
            key = collection.rpartition(".")[2]
            for name in self._request.tensors:
                count = name.split(".").count(key) if name.startswith(f"{collection}.") else 0
                if any(stored.split(".").count(key) < count for stored in trials[name].stored):
                    handled.add(collection)
        return handled

    def _home_of(self, statistics: str) -> str:
        """Where the parameters are whose layers have these statistics."""
        root = parent_of(statistics)
        layers = {below(statistics, module) for module in self._modules if f"{module}.".startswith(f"{statistics}.")}
        homes = [child_of(root, key) for key in (f"{PARAMETERS}.{PARAMETERS}", PARAMETERS, "model", "")]
        for home in homes:
            if any(child_of(home, layer) in self._modules for layer in layers):
                return home
        return next((home for home in homes if home in self._parameters), root)

    def _is_among_collections(self, parameters: str) -> bool:
        root = parent_of(parameters)
        names = (*self._request.tensors, *self._request.other_names)
        inside = (name for name in names if not root or name.startswith(f"{root}."))
        return all(below(root, name).partition(".")[0] in _COLLECTIONS for name in inside)


def _named(key: str, modules: Collection[str]) -> list[str]:
    """The names that end with `key`, and enclose a module."""
    return sorted({name for module in modules for name in _ending_with(key, module)})


def _ending_with(key: str, module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[: position + 1]) for position, part in enumerate(parts) if part == key)
