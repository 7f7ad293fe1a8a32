"""Finds the installed plugins, and says what they declare. One that is broken is reported, and the rest stay usable."""

import logging
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import pluggy

from hyperpar.hooks import specs
from hyperpar.hooks.calling import PLUGIN_FAILURES, Declaration, GuardedCall, Priority

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILTIN_NAME = "builtin"
_BUILTIN_MODULE = "hyperpar.builtin"

_log = logging.getLogger("hyperpar")
_cache_clearers: list[Callable[[], None]] = []


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Item = TypeVar("Item")
NamedItem = TypeVar("NamedItem", bound=_Named)
Function = TypeVar("Function", bound=Callable[..., Any])


def cache_until_reset(function: Function) -> Function:
    """Caches a function whose result depends on the installed plugins.

    Args:
        function: A function with hashable arguments.

    Returns:
        The function with a cache, which `reset` empties.
    """
    cached = cache(function)
    _cache_clearers.append(cached.cache_clear)
    return cast(Function, cached)


def reset() -> None:
    """Forgets the plugins and all that they declared, so that the next use looks again. This is meant for tests."""
    for clear in _cache_clearers:
        clear()


class Plugins:
    """The installed plugins. Making this object imports each one's entry module.

    Attributes:
        broken: Why each broken plugin was left out, by the plugin's name.
    """

    def __init__(self) -> None:
        self.broken: dict[str, str] = {}
        self._manager = pluggy.PluginManager(specs.PROJECT)
        self._manager.add_hookspecs(specs)
        self._names: list[str] = []
        # pluggy's own loader would stop at the first failure.
        for entry_point in _entry_points():
            self._load(entry_point)

    def call(self, hook_name: str, item_type: type[Item]) -> tuple[Declaration[Item], ...]:
        """Calls a hook.

        Args:
            hook_name: One of the hooks in `hyperpar.hooks.specs`.
            item_type: The class of which every declared item must be an instance.

        Returns:
            What the sound plugins declare, in pluggy's order.
        """
        implementations = getattr(self._manager.hook, hook_name).get_hookimpls()
        implementations.sort(key=self._registration_order)
        return GuardedCall(hook_name, item_type, self.report_broken).run(implementations)

    def report_broken(self, plugin: str, reason: str) -> None:
        """Records that a plugin is broken, and warns the first time.

        Args:
            plugin: The plugin's name.
            reason: What went wrong.
        """
        if plugin not in self.broken:
            self.broken[plugin] = reason
            _log.warning("hyperpar plugin %r is broken and was left out (%s); fix or uninstall it", plugin, reason)

    def _load(self, entry_point: "EntryPoint") -> None:
        name = entry_point.name
        try:
            self._manager.register(entry_point.load(), name=name)
        except PLUGIN_FAILURES as error:
            self.report_broken(name, f"{entry_point.value}: {type(error).__name__}: {error}")
            # pluggy keeps the implementations that it had accepted before it met an invalid one.
            if name not in self._names and self._manager.has_plugin(name):
                self._manager.unregister(name=name)
        else:
            self._names.append(name)

    def _registration_order(self, implementation: pluggy.HookImpl) -> tuple[bool, int]:
        # pluggy calls first what was registered last, so this order asks the plugins in the order they were found.
        # hyperpar's own is registered first, so that another plugin's `tryfirst` or `trylast` goes beyond its own.
        name = implementation.plugin_name
        return name != BUILTIN_NAME, -self._names.index(name)


@cache_until_reset
def installed_plugins() -> Plugins:
    """Finds and imports the plugins, once.

    Returns:
        This process's plugins.
    """
    return Plugins()


@cache_until_reset
def declarations(hook_name: str, item_type: type[Item]) -> tuple[Declaration[Item], ...]:
    """Says what the plugins declare through a hook, and which plugin declares each item.

    Args:
        hook_name: One of the hooks in `hyperpar.hooks.specs`.
        item_type: The class of which every declared item must be an instance.

    Returns:
        A declaration for each item of `declared`, in the same order.
    """
    return installed_plugins().call(hook_name, item_type)


@cache_until_reset
def declared(hook_name: str, item_type: type[Item]) -> tuple[Item, ...]:
    """Says what the plugins declare through a hook. The hook is called once in a process.

    An implementation that raises, or that returns anything but `item_type`, is reported and left out.

    Args:
        hook_name: One of the hooks in `hyperpar.hooks.specs`.
        item_type: The class of which every declared item must be an instance.

    Returns:
        The items in pluggy's order: those of `tryfirst` implementations, the ordinary ones in the order in which their
        plugins were found, and then those of `trylast` ones. Two may have the same name; see `declared_by_name`.
    """
    return tuple(declaration.item for declaration in declarations(hook_name, item_type))


def declared_by_name(hook_name: str, item_type: type[NamedItem]) -> dict[str, NamedItem]:
    """Says what the plugins declare through a hook, with one item for each name.

    Of two items with one name, the earlier in pluggy's order is kept. But where neither implementation asks for a place
    in that order, the later item replaces the earlier.

    Args:
        hook_name: One of the hooks in `hyperpar.hooks.specs`.
        item_type: The class of which every declared item must be an instance. It has a `name`.

    Returns:
        The items by name, in the order of `declared`.
    """
    winners: dict[str, Declaration[NamedItem]] = {}
    for declaration in declarations(hook_name, item_type):
        name = declaration.item.name
        rival = winners.get(name)
        if rival is None or rival.priority == declaration.priority == Priority.NORMAL:
            winners[name] = declaration
    return {name: winner.item for name, winner in winners.items()}


def _entry_points() -> list["EntryPoint"]:
    from importlib.metadata import EntryPoint, entry_points  # This import is slow.

    # hyperpar's own plugin is loaded even from a source tree that is not installed. Without its launchers, every rank
    # would take itself for a job of one.
    builtin = EntryPoint(BUILTIN_NAME, _BUILTIN_MODULE, specs.PROJECT)
    others = [entry_point for entry_point in entry_points(group=specs.PROJECT) if entry_point.value != _BUILTIN_MODULE]
    return [builtin, *others]
