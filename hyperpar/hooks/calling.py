"""Calls one hook through pluggy, in such a way that a faulty implementation cannot affect the others.

pluggy abandons a call at the first exception. So each implementation is put inside a guard, which has the same options,
and pluggy calls the guards.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from enum import IntEnum
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import pluggy

from hyperpar.hooks import specs

Item = TypeVar("Item")

_Results = list[Any]
"""What a pluggy call gives: the result of each implementation that did not return `None`."""

PLUGIN_FAILURES = (Exception, SystemExit)
"""What counts as a plugin's fault. A `KeyboardInterrupt` is the user's, and passes."""


class Priority(IntEnum):
    """How an implementation asked to be ordered. A lower value comes first."""

    WRAPPER = 0
    FIRST = 1
    NORMAL = 2
    LAST = 3


@dataclass(frozen=True)
class Declaration(Generic[Item]):
    """One item that a hook declared.

    Attributes:
        item: The item.
        plugin: The name of the plugin that declared it.
        priority: How that plugin's implementation asked to be ordered.
    """

    item: Item
    plugin: str
    priority: Priority


class GuardedCall(Generic[Item]):
    """One call of one hook.

    Args:
        hook_name: The hook to call.
        item_type: The class of which every declared item must be an instance.
        report: Is given a plugin's name and the reason, for each implementation that fails.
    """

    def __init__(self, hook_name: str, item_type: type[Item], report: Callable[[str, str], None]) -> None:
        self._hook_name = hook_name
        self._item_type = item_type
        self._report = report
        self._declarations_by_id: dict[int, Declaration[Item]] = {}

    def run(self, implementations: Iterable[pluggy.HookImpl]) -> tuple[Declaration[Item], ...]:
        """Makes the call.

        Args:
            implementations: The hook's implementations, in the order in which to register them with pluggy.

        Returns:
            What the sound implementations declared, in pluggy's order and as the sound wrappers left it.
        """
        manager = pluggy.PluginManager(specs.PROJECT)
        manager.add_hookspecs(specs)
        for position, implementation in enumerate(implementations):
            guard = self._guard(implementation)
            manager.register(SimpleNamespace(**{self._hook_name: guard}), name=str(position))

        results = getattr(manager.hook, self._hook_name)()
        return tuple(self._declarations_by_id[id(item)] for item in self._items_in(results))

    def _guard(self, implementation: pluggy.HookImpl) -> Callable[[], Any]:
        def plain_guard() -> Any:
            return self._call_plain(implementation)

        def wrapper_guard() -> Generator[None, _Results, _Results]:
            return (yield from self._call_wrapper(implementation))

        is_wrapper = _priority(implementation) is Priority.WRAPPER
        mark = specs.hookimpl(wrapper=is_wrapper, tryfirst=implementation.tryfirst, trylast=implementation.trylast)
        return mark(wrapper_guard if is_wrapper else plain_guard)

    def _call_plain(self, implementation: pluggy.HookImpl) -> Any:
        try:
            result = implementation.function()
            self._accept([result], implementation)
        except PLUGIN_FAILURES as error:
            self._reject(implementation, error)
            return None
        return result

    def _call_wrapper(self, implementation: pluggy.HookImpl) -> Generator[None, _Results, _Results]:
        try:
            wrapper: Any = implementation.function()
            next(wrapper)
        except PLUGIN_FAILURES as error:
            self._reject(implementation, error)
            return (yield)

        results = yield

        try:
            # The wrapper gets a copy, since it may change the lists and then fail.
            changed_results = _finish_wrapper(wrapper, _copy(results), is_old_style=implementation.hookwrapper)
            self._accept(changed_results, implementation)
        except PLUGIN_FAILURES as error:
            self._reject(implementation, error)
            return results
        return changed_results

    def _accept(self, results: _Results, implementation: pluggy.HookImpl) -> None:
        """Checks the results, and credits the implementation with the items that have not been seen before."""
        for item in self._items_in(results):
            declaration = Declaration(item, implementation.plugin_name, _priority(implementation))
            self._declarations_by_id.setdefault(id(item), declaration)

    def _reject(self, implementation: pluggy.HookImpl, error: BaseException) -> None:
        self._report(implementation.plugin_name, f"{self._hook_name}: {type(error).__name__}: {error}")

    def _items_in(self, results: _Results) -> list[Item]:
        """Flattens the results, and raises `TypeError` if one has the wrong type."""
        if not isinstance(results, list | tuple):
            raise TypeError(f"expected a wrapper to return the list of results, found {results!r:.80}")

        type_name = self._item_type.__name__
        items = []
        for result in results:
            if result is None:
                continue
            if self._hook_name in specs.SINGLE_ITEM_HOOKS:
                if not isinstance(result, self._item_type):
                    raise TypeError(f"expected a {type_name}, found {result!r:.80}")
                items.append(result)
            else:
                if not _is_list_of(result, self._item_type):
                    raise TypeError(f"expected a list of {type_name}, found {result!r:.80}")
                items.extend(result)
        return items


def _finish_wrapper(wrapper: Generator[None, Any, Any], results: _Results, *, is_old_style: bool) -> _Results:
    """Runs the part of a wrapper that follows its `yield`, and returns the results as it leaves them."""
    # A `hookwrapper=True` function receives a `pluggy.Result`, and changes that instead of returning a value.
    outcome = pluggy.Result.from_call(lambda: results)
    try:
        wrapper.send(outcome if is_old_style else results)
    except StopIteration as stop:
        return outcome.get_result() if is_old_style else stop.value
    raise RuntimeError("expected a wrapper to yield once, found a second yield")


def _priority(implementation: pluggy.HookImpl) -> Priority:
    if implementation.wrapper or implementation.hookwrapper:
        return Priority.WRAPPER
    if implementation.trylast:
        return Priority.LAST
    if implementation.tryfirst:
        return Priority.FIRST
    return Priority.NORMAL


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, item_type) for item in value)


def _copy(results: _Results) -> _Results:
    return [list(result) if isinstance(result, list) else result for result in results]
