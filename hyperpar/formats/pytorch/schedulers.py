"""What a stored scheduler holds for each of its optimizer's parameter groups."""

from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.formats.run_names import SCHEDULER
from hyperpar.platform.schedulers import is_group_list
from hyperpar.state.optimizers.record import Schedule, encode_each


def stored_schedules(values: Mapping[str, Any], group_count: int) -> list[dict[str, Schedule]]:
    """For each group, the `schedules` of its parameters' records, as a save of the same scheduler would give them."""
    prefix = f"{SCHEDULER}."
    lists: dict[str, list[Any]] = {}
    for name, value in values.items():
        if name.startswith(prefix):
            lists.update(_group_lists(name.removeprefix(prefix), value, group_count))
    if not lists:
        return [{} for _ in range(group_count)]
    by_group = [{path: items[group] for path, items in lists.items()} for group in range(group_count)]
    return [{SCHEDULER: Schedule(group_count, encode_each(items))} for items in by_group]


def _group_lists(path: str, value: Any, group_count: int) -> Iterator[tuple[str, list[Any]]]:
    """A scheduler may hold others, as `SequentialLR` does."""
    if is_group_list(value, group_count):
        yield path, value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _group_lists(f"{path}.{key}", child, group_count)
