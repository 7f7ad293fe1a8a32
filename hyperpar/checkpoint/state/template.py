"""The state being loaded into. Where it has no fixed structure, it takes the checkpoint's."""

import copy
from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.builds import Build, Loaded
from hyperpar.checkpoint.state.containers import is_plain, key_text
from hyperpar.checkpoint.state.flatten import STORED_VALUE, FlatState, Path
from hyperpar.checkpoint.state.nests import steps_of
from hyperpar.checkpoint.state.optimizers.leaves import Site
from hyperpar.checkpoint.state.optimizers.planning import Plan
from hyperpar.checkpoint.state.optimizers.restoring import restore
from hyperpar.checkpoint.state.optimizers.stored import StoredOptimizer
from hyperpar.platform import get_platform


@dataclass
class Stored:
    """The structure of stored leaves: a leaf has a name, a container has children."""

    name: str | None = None
    kind: str = "dict"
    children: dict[Any, "Stored"] = field(default_factory=dict)


_ABSENT = object()
_DICTS = (dict, OrderedDict, defaultdict, Counter)


def _keyed_like(template: Any, stored: Stored) -> Stored:
    """Other tools store every key as text, and do not tell a tuple from a list, or a list from a numbered dict."""
    if type(template) not in (list, tuple, *_DICTS) or not template:
        return stored
    keys = template if isinstance(template, dict) else range(len(template))
    own, is_numbered = {key_text(key): key for key in keys}, all(type(key) is int for key in keys)
    children = {key_text(key): (key, child) for key, child in stored.children.items()}
    if is_numbered and all(text.removeprefix("-").isdecimal() for text in children):
        own |= {text: int(text) for text in children}
    elif not isinstance(template, dict) or own.keys().isdisjoint(children):
        return stored
    if len(children) < len(stored.children):
        return stored
    kind = "dict" if isinstance(template, dict) else type(template).__name__
    return Stored(None, kind, {own.get(text, key): child for text, (key, child) in children.items()})


class Template(FlatState):
    def __init__(
        self,
        source: Source,
        *,
        adopt_shapes: bool = False,
        ignore: Callable[[str], bool] = lambda name: False,
    ) -> None:
        super().__init__()
        self.notes: list[str] = []
        self._source, self._adopt_shapes = source, adopt_shapes
        self._ignore = ignore
        self._numbers: dict[Hashable, str] = {}

    def _leaves_out(self, name: str) -> bool:
        return self._ignore(name)

    def _optimizer_leaves(self, site: Site, path: Path) -> Build:
        plan = Plan(site, StoredOptimizer(site, self._source), self._ignore)
        self.notes += plan.notes()
        builds = {}
        for leaf in (leaf for wanted in plan.wanted for leaf in wanted.leaves):
            name = site.prefix(leaf.slot) + leaf.place.name
            names = [*self._names_under(name)] if leaf.form == "nest" else []
            builds[leaf.slot, leaf.place.name] = (names or [name], self._slot(site, leaf, path))
        shared = self._shared(site, path)

        def build(loaded: Loaded) -> Any:
            loaded.replaced += 1  # unless the optimizer turns out to be updated in place
            found = {
                key: build_slot(loaded)
                for key, (names, build_slot) in builds.items()
                if all(name in loaded.leaves for name in names)
            }
            return restore(plan, found, shared(loaded))

        return build

    def _complete(self, template: Any, name: str) -> Any:
        if name and self._ignore(name):
            return template
        if name in self._source.values and is_plain(template):
            return STORED_VALUE if self._object_depth else template
        stored = self._structure(name, with_tensors=self._object_depth > 0)
        return self._merge(template, stored, top=True) if stored.children else template

    def has_leaves_under(self, name: str) -> bool:
        return next(self._names_under(name), None) is not None

    def _merge(self, template: Any, stored: Stored, top: bool = False) -> Any:
        """A fresh object's `state_dict` may lack what a running one has, and the other way round."""
        if stored.name is not None:
            return self._leaf(template, stored.name)
        own: dict[Any, Any] = {}
        stored = _keyed_like(template, stored)
        if type(template) in (list, tuple) and stored.kind != "dict":
            own = dict(enumerate(template))
        elif type(template) in _DICTS and stored.kind == "dict":
            own = template
        elif template is not _ABSENT and not is_plain(template):
            return template
        merged = {key: self._merge(own.get(key, _ABSENT), child) for key, child in stored.children.items()}
        # What only the template has stays, to be reported as missing, unless it is just part of a nested value.
        merged |= {key: item for key, item in own.items() if key not in merged and (top or not is_plain(item))}
        merged = {key: item for key, item in merged.items() if item is not _ABSENT}
        if stored.kind == "dict":
            rebuilt = copy.copy(own)  # keeps the subclass and its attributes
            rebuilt.clear()
            rebuilt.update(merged)
            return rebuilt
        if merged.keys() != set(range(len(merged))):
            return template
        return (list if stored.kind == "list" else tuple)(merged[index] for index in range(len(merged)))

    def _leaf(self, template: Any, name: str) -> Any:
        if self._ignore(name):
            return template
        if template is not _ABSENT and not is_plain(template) and not self._needs_new(template, name):
            return template
        if name in self._source.values:
            return STORED_VALUE
        origin, tensor = self._source.origins.get(name), self._source.tensors[name]
        # Only a template can say how a sharded tensor is to be cut.
        if origin is None or not self._source.held_whole_by_all(name):
            return template
        imported = {platform.name: platform for platform in self._dispatcher.platforms}
        return (imported.get(origin.platform or "") or get_platform("numpy")).new_tensor(*tensor)

    def _needs_new(self, template: Any, name: str) -> bool:
        """A fresh object may hold an empty tensor where a running one has collected something, or one number twice."""
        view, stored = self._dispatcher.view_tensor(template), self._source.tensors.get(name)
        if view is None or stored is None:
            return False
        if view.shape != stored.shape:
            return self._adopt_shapes or 0 in view.shape
        if view.shape or view.identity is None or view.immutable or view.dtype != stored.dtype:
            return False
        stored_as = self._source.ties.get(name, name)
        return self._numbers.setdefault(view.identity, stored_as) != stored_as

    def _structure(self, prefix: str, with_tensors: bool) -> Stored:
        root = Stored()
        for name in self._names_under(prefix):
            if with_tensors or name in self._source.values:
                node = root
                for kind, key in self._steps_below(prefix, name):
                    node.kind = kind
                    node = node.children.setdefault(key, Stored())
                node.name = name
        return root

    def _steps_below(self, prefix: str, name: str) -> list[tuple[str, Any]]:
        rest = name[len(prefix) + 1 :] if prefix else name
        steps = steps_of(self._source, name)
        for start in reversed(range(len(steps))):
            if ".".join(key_text(key) for _, key in steps[start:]) == rest:
                return steps[start:]
        return [("dict", rest)]

    def _names_under(self, prefix: str) -> Iterator[str]:
        start = f"{prefix}." if prefix else ""
        names = self._sorted_names
        found = names[bisect_left(names, start) : bisect_left(names, f"{prefix}/") if prefix else len(names)]
        return iter(sorted((name for name in found if name), key=self._positions.__getitem__))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate([*self._source.values, *self._source.tensors])}

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._positions)
