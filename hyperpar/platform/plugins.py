"""Finds the installed plugins. One that is broken is reported, and the others stay usable."""

import logging
from functools import cache
from typing import Any

import pluggy

from hyperpar.platform import hooks

_log = logging.getLogger("hyperpar")


class Plugins:
    def __init__(self) -> None:
        from importlib.metadata import entry_points

        self.broken: dict[str, str] = {}
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        # pluggy's own loader stops at the first failure.
        for entry_point in entry_points(group=hooks.PROJECT):
            try:
                self._manager.register(entry_point.load(), name=entry_point.name)
            except (Exception, SystemExit) as error:
                self.report_broken(entry_point.name, f"{entry_point.value}: {type(error).__name__}: {error}")

    def collect(self, hook: str, expected: type) -> list[tuple[str, Any]]:
        """(plugin name, result) from each implementation of a hook that takes no arguments."""
        results = []
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                result = implementation.function()
                if not isinstance(result, expected | None):
                    raise TypeError(f"expected a {expected.__name__}, found {result!r}")
            except Exception as error:
                self.report_broken(implementation.plugin_name, f"{hook}: {type(error).__name__}: {error}")
                continue
            if result is not None:
                results.append((implementation.plugin_name, result))
        return results

    def report_broken(self, plugin: str, reason: str) -> None:
        if plugin not in self.broken:
            self.broken[plugin] = reason
            _log.warning("hyperpar plugin %r is broken and was left out (%s); fix or uninstall it", plugin, reason)


@cache
def installed_plugins() -> Plugins:
    return Plugins()
