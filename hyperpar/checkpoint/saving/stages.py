"""Joins the schedulers of pipeline stages that have different parameter groups.

Their lists by group differ, and are stored empty, since each parameter's record has its own items. The rest must agree.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hyperpar.metadata import enclosing_names
from hyperpar.platform import codec
from hyperpar.platform.schedulers import is_group_list
from hyperpar.rules.stored import same_value
from hyperpar.state.optimizers.schedules import EMPTIED_LISTS
from hyperpar.state.paths import key_text


class Stage(NamedTuple):
    """Ranks that have the same plain values."""

    values: dict[str, Any]
    """Encoded."""
    group_counts: Mapping[str, int]
    """For each scheduler, the number of its optimizer's groups."""


class _Disagreement(Exception):
    pass


def join_schedulers(stages: Sequence[Stage]) -> None:
    """Makes the stages' values equal wherever they differ only in a scheduler's lists by group."""
    emptied: dict[str, list[str]] = {}
    scheduler_names = {name for stage in stages for name in stage.group_counts}
    if not scheduler_names:
        return
    for name in dict.fromkeys(name for stage in stages for name in stage.values):
        scheduler = next((place for place in enclosing_names(name) if place in scheduler_names), None)
        holders = [stage for stage in stages if name in stage.values]
        if not scheduler or not all(scheduler in stage.group_counts for stage in holders):
            continue
        variants = [codec.decode(stage.values[name]) for stage in holders]
        group_counts = [stage.group_counts[scheduler] for stage in holders]
        try:
            joined, paths = _joined(variants, group_counts, name.removeprefix(f"{scheduler}."))
        except _Disagreement:
            continue  # to be reported with every other disagreement
        if paths:
            emptied.setdefault(scheduler, []).extend(paths)
            for stage in holders:
                stage.values[name] = codec.encode(joined)
    for scheduler, paths in emptied.items():
        stages[0].values[f"{scheduler}.{EMPTIED_LISTS}"] = paths


def _joined(variants: Sequence[Any], group_counts: Sequence[int], path: str) -> tuple[Any, list[str]]:
    """One value for all the variants, and the paths of the lists that were emptied to make it."""
    first = variants[0]
    if all(same_value(first, other) for other in variants[1:]):
        return first, []
    if any(type(variant) is not type(first) for variant in variants):
        raise _Disagreement
    if isinstance(first, list) and all(map(is_group_list, variants, group_counts)):
        return [], [path]

    all_keys = [_keys(variant) for variant in variants]
    if any(keys != all_keys[0] for keys in all_keys):
        raise _Disagreement
    joined = first.copy()
    paths = []
    for key in all_keys[0]:
        children = [variant[key] for variant in variants]
        joined[key], inner_paths = _joined(children, group_counts, f"{path}.{key_text(key)}")
        paths += inner_paths
    return joined, paths


def _keys(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container)
    if isinstance(container, list):
        return list(range(len(container)))
    raise _Disagreement
