"""Walks a state, naming its leaves and remembering how to put loaded ones back."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from hyperpar.checkpoint.format.manifest import Origin, Step
from hyperpar.checkpoint.state.builds import Build, Loaded, absorbing
from hyperpar.checkpoint.state.containers import (
    expand_builtin,
    is_one_value,
    is_plain,
    is_stateful,
    is_vacant,
    key_text,
    refill,
    update_in_place,
)
from hyperpar.checkpoint.state.generators import expand_generator
from hyperpar.checkpoint.state.links import ParameterLink
from hyperpar.checkpoint.state.optimizers.leaves import Leaf, Site, saved_leaves
from hyperpar.checkpoint.state.optimizers.naming import Finder
from hyperpar.checkpoint.state.optimizers.record import SHARED
from hyperpar.checkpoint.state.per_rank import PerRank
from hyperpar.errors import HyperparError, InvalidValueError, bullet_list
from hyperpar.platform import Branch, OptimizerView, TensorView, codec
from hyperpar.platform.dispatch import Dispatcher

Path = tuple[tuple[str, Any], ...]
STORED_VALUE = object()
"""Stands in a template for a plain value that only the checkpoint has."""


class FlatState:
    """A state's tensors and plain values by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorView] = {}
        self.originals: dict[str, Any] = {}
        """The native tensors."""
        self.values: dict[str, Any] = {}
        self.per_rank: dict[str, PerRank] = {}
        self.links: dict[str, ParameterLink] = {}
        """The leaves that are an optimizer's state for one parameter."""
        self.origins: dict[str, Origin] = {}
        self._dispatcher = Dispatcher()
        self._problems: list[str] = []
        self._object_depth = 0
        self._optimizers: list[Callable[[Finder], None]] = []
        self.plain_optimizers: Collection[str] = ()
        """The names of optimizers to treat as the containers that they are."""

    def flatten(self, state: Any) -> None:
        try:
            self._build = self._walk(state, "", ())
            if self._optimizers and not self._problems:
                finder = Finder(self.tensors, self.originals, self._dispatcher)
                for add_leaves in self._optimizers:
                    add_leaves(finder)
        except _TooDeep as error:
            raise InvalidValueError(str(error)) from None
        if self._problems:
            raise InvalidValueError(f"hyperpar cannot handle this state:{bullet_list(self._problems)}")

    def rebuild(self, leaves: Mapping[str, Any]) -> Any:
        """The state with the given leaves in place of its own."""
        return self._build(Loaded(leaves))

    def platform_name(self) -> str | None:
        """The frameworks that own the tensors."""
        return "+".join(self._dispatcher.owner_names()) or None

    def _complete(self, template: Any, name: str) -> Any:
        """A load fills a plain container, or an object's `state_dict`, with places for what is stored there."""
        return template

    def _walk(self, value: Any, name: str, path: Path) -> Build:
        try:
            return self._visit(value, name, path)
        except HyperparError as error:
            self._problems.append(f"{name or 'the state'}: {error}")
            return lambda loaded: value

    def _visit(self, value: Any, name: str, path: Path) -> Build:
        if len(path) > codec.MAX_DEPTH:
            raise _TooDeep(f"the state nests more than {codec.MAX_DEPTH} levels deep, or contains itself: {name:.60}")
        if value is STORED_VALUE:
            return self._value(None, name, path)
        kind = type(value)
        if kind not in codec.SCALARS and kind not in codec.CONTAINERS:
            if (view := self._dispatcher.view_tensor(value)) is not None:
                return self._tensor(value, view, name, path)
            if (build := self._object(value, name, path)) is not None:
                return build
        elif kind is tuple and (optimizer := self._view_optimizer(value, name)) is not None:
            return self._optimizer(value, optimizer, name, path)
        if not self._object_depth and (is_vacant(value) or (kind in codec.CONTAINERS and is_one_value(value))):
            inner = self._plain_or_builtin(self._complete(value, name), name, path)
            return lambda loaded: refill(value, inner(loaded), loaded.changed)
        return self._plain_or_builtin(value, name, path)

    def _plain_or_builtin(self, value: Any, name: str, path: Path) -> Build:
        kind = type(value)
        if is_one_value(value):
            return self._value(value, name, path)
        if (branch := expand_builtin(value)) is not None:
            return self._builtin(value, branch, name, path)
        raise InvalidValueError(
            f"found a {kind.__module__}.{kind.__qualname__}; expected a tensor, a model, a plain value, a container of "
            "those, or an object with state_dict and load_state_dict. Convert it, since nothing is pickled"
        )

    def _object(self, value: Any, name: str, path: Path) -> Build | None:
        if isinstance(value, PerRank):
            self._claim(name)
            self.per_rank[name] = value
            return lambda loaded: loaded.leaves[name]() if name in loaded.leaves else value
        if (optimizer := self._view_optimizer(value, name)) is not None:
            return self._optimizer(value, optimizer, name, path)
        if (branch := expand_generator(value) or self._dispatcher.expand(value)) is not None:
            return self._native(value, branch, name, path)
        if not is_stateful(value):
            return None
        inner = self._object_state(value.state_dict(), name, path)

        def restore(state: Any) -> Any:
            value.load_state_dict(state)
            return value

        return absorbing(value, lambda loaded: restore(inner(loaded)))

    def _view_optimizer(self, value: Any, name: str) -> OptimizerView | None:
        is_plain_one = any(f"{name}.".startswith(f"{plain}.") or not plain for plain in self.plain_optimizers)
        return None if is_plain_one else self._dispatcher.view_optimizer(value)

    def _object_state(self, state: Any, name: str, path: Path) -> Build:
        self._object_depth += 1
        try:
            return self._walk(self._complete(state, name), name, path)
        finally:
            self._object_depth -= 1

    def _optimizer(self, optimizer: Any, view: OptimizerView, name: str, path: Path) -> Build:
        """Its leaves are named after its parameters, so they wait until the rest of the state has been walked."""
        builds: list[Build] = []

        def add_leaves(finder: Finder) -> None:
            try:
                if not self._leaves_out(name):
                    site = Site(name, view, finder.places(name, view.parameters), self._dispatcher)
                    builds.append(self._optimizer_leaves(site, path))
            except HyperparError as error:
                self._problems.append(f"{name or 'the state'}: {error}")

        self._optimizers.append(add_leaves)
        return absorbing(optimizer, lambda loaded: builds[0](loaded) if builds else optimizer)

    def _leaves_out(self, name: str) -> bool:
        return False

    def _optimizer_leaves(self, site: Site, path: Path) -> Build:
        for leaf in saved_leaves(site):
            self._slot(site, leaf, path)
        return self._shared(site, path)

    def _slot(self, site: Site, leaf: Leaf, path: Path) -> Build:
        prefix = site.prefix(leaf.slot)
        name = prefix + leaf.place.name
        path = (*path, *(("dict", key) for key in f"{leaf.slot}.{leaf.place.name}".split(".")))
        if leaf.form == "nest":
            return self._object_state(leaf.value, name, path)
        self.links[name] = leaf.place.link(prefix)
        return (self._value if leaf.form == "value" else self._walk)(leaf.value, name, path)

    def _shared(self, site: Site, path: Path) -> Build:
        shared = dict(site.view.shared)
        return self._child(shared, "dict", SHARED, site.name, path) if shared else lambda loaded: shared

    def _tensor(self, tensor: Any, view: TensorView, name: str, path: Path) -> Build:
        self._claim(name)
        self.tensors[name], self.originals[name] = view, tensor
        if self._object_depth:
            owner = self._dispatcher.owner(tensor)
            self.origins[name] = Origin(_steps(path), owner.name if owner else None)

        def build(loaded: Loaded) -> Any:
            loaded.replaced += view.immutable
            return loaded.leaves.get(name, tensor)

        return build

    def _value(self, value: Any, name: str, path: Path) -> Build:
        self._claim(name)
        self.values[name] = value
        if any(kind != "dict" or type(key) is not str or "." in key for kind, key in path):
            self.origins[name] = Origin(_steps(path))
        return lambda loaded: loaded.leaves.get(name, value)

    def _native(self, container: Any, branch: Branch, name: str, path: Path) -> Build:
        builds = {
            key: self._walk(child, name, path) if key == "" else self._child(child, "dict", key, name, path)
            for key, child in branch.children.items()
        }
        return absorbing(
            container, lambda loaded: branch.rebuild({key: build(loaded) for key, build in builds.items()})
        )

    def _builtin(self, container: Any, branch: Branch, name: str, path: Path) -> Build:
        may_change = not self._object_depth  # a state_dict is not ours to change
        kind = "list" if isinstance(container, list) else "tuple" if type(container) is tuple else "dict"
        builds = {key: self._child(child, kind, key, name, path) for key, child in branch.children.items()}

        def build(loaded: Loaded) -> Any:
            replaced = loaded.replaced
            children = {key: build_child(loaded) for key, build_child in builds.items()}
            # Code that works with immutable arrays expects its pytrees to stay as they are too.
            is_free = may_change and loaded.replaced == replaced and id(container) not in loaded.changed
            if is_free and update_in_place(container, children):
                loaded.changed.add(id(container))
                return container
            return branch.rebuild(children)

        return build

    def _child(self, child: Any, kind: str, key: Any, name: str, path: Path) -> Build:
        text = key if type(key) is str and key.isascii() else key_text(key)
        return self._walk(child, f"{name}.{text}" if path else text, (*path, (kind, key)))

    def _claim(self, name: str) -> None:
        if name in self.tensors or name in self.values or name in self.per_rank:
            raise InvalidValueError("two leaves have this name, since names join keys with dots; rename one")


def check_each(tensors: Mapping[str, TensorView], check: Callable[[TensorView], None], heading: str) -> None:
    problems = []
    for name, view in tensors.items():
        try:
            check(view)
        except HyperparError as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise InvalidValueError(f"{heading}:{bullet_list(problems)}")


class _TooDeep(Exception):
    """Ends the whole walk, which a state that contains itself twice would otherwise never finish."""


def _steps(path: Path) -> list[Step]:
    steps: list[Any] = [(kind, codec.encode(key) if is_plain(key) else key_text(key)) for kind, key in path]
    return steps
