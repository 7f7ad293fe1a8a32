"""A scheduler's lists that have an item for each parameter group, such as its base rates.

The groups change with the pipeline's split, and the parameters do not. So each parameter's record has its group's
items, and a load puts the lists together again for the groups that there are now.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np

from hyperpar.dtypes import Array, numpy_dtype
from hyperpar.errors import MismatchError
from hyperpar.metadata import Metadata
from hyperpar.platform import codec
from hyperpar.state.names import NamePredicate
from hyperpar.state.optimizers.record import OptimizerRecord, Schedule, encode_each
from hyperpar.state.optimizers.sites import OptimizerSite, Scheduler
from hyperpar.state.optimizers.stored import StoredOptimizer

EMPTIED_LISTS = "lists_by_parameter"
"""A leaf of a scheduler whose lists differed between the ranks. It has their paths, and they are stored empty."""

_ItemsByParameter = Mapping[str, Any]


@dataclass(frozen=True)
class Regrouping:
    """How a load changes a scheduler's stored `state_dict` to fit the optimizer's groups."""

    scheduler: Scheduler
    lists: Mapping[str, Sequence[Any]]
    is_complete: bool
    """False if some list might go by group, and is left in its stored order."""

    def target(self, metadata: Metadata) -> Any:
        """What to load into. Its lists fit the stored ones, whose length may be another than its own."""
        lists = {path: _places_for_tensors(f"{self.scheduler.name}.{path}", metadata) for path in self.lists}
        return self.scheduler.view.with_lists(self.scheduler.state, lists)

    def apply(self, loaded: Any) -> Any:
        if isinstance(loaded, dict) and EMPTIED_LISTS in loaded:
            loaded = {key: value for key, value in loaded.items() if key != EMPTIED_LISTS}
        return self.scheduler.view.with_lists(loaded, self.lists)


def schedules_by_group(site: OptimizerSite) -> list[dict[str, Schedule]]:
    """For each of the optimizer's groups, its part of each scheduler."""
    group_count = site.view.group_count
    by_group: list[dict[str, Schedule]] = [{} for _ in range(group_count)]
    for scheduler in site.schedulers:
        lists = scheduler.view.group_lists(scheduler.state)
        for group, schedules in enumerate(by_group):
            own_items = encode_each({path: items[group] for path, items in lists.items()})
            schedules[scheduler.name] = Schedule(group_count, own_items)
    return by_group


def plan_regroupings(site: OptimizerSite, metadata: Metadata, ignore: NamePredicate) -> dict[str, Regrouping]:
    """By name, each of the optimizer's schedulers that the records say something of.

    Raises:
        MismatchError: If one group's parameters were saved with different items.
    """
    schedulers = [scheduler for scheduler in site.schedulers if not ignore(scheduler.name)]
    if not schedulers:
        return {}
    stored = StoredOptimizer(site, metadata)
    groups: list[dict[str, OptimizerRecord]] = [{} for _ in range(site.view.group_count)]
    for state, places in zip(site.view.parameters, site.places, strict=True):
        place, record = stored.find(places)
        if record is not None:
            groups[state.group][place.name] = record
    planned = {scheduler.name: _plan_regrouping(scheduler, groups, metadata) for scheduler in schedulers}
    return {name: regrouping for name, regrouping in planned.items() if regrouping is not None}


def check_needs_no_regrouping(name: str, metadata: Metadata) -> None:
    """For a `state_dict` that has no regrouping.

    Raises:
        MismatchError: If it is a scheduler's, whose lists only the optimizer's records hold.
    """
    if _emptied_lists(metadata, name):
        raise MismatchError(
            "its rates differed between the ranks, so they are stored with its optimizer; load that in the same call, "
            "or leave the scheduler out with ignore="
        )


def _places_for_tensors(list_name: str, metadata: Metadata) -> list[Array]:
    """A list of plain values needs none, since it is stored as one value."""
    item_names = (f"{list_name}.{index}" for index in count())
    stored = [metadata.tensors[name] for name in takewhile(metadata.tensors.__contains__, item_names)]
    return [np.zeros(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in stored]


def _emptied_lists(metadata: Metadata, scheduler_name: str) -> Sequence[str]:
    paths = metadata.values.get(f"{scheduler_name}.{EMPTIED_LISTS}")
    return paths if isinstance(paths, list) else ()


def _plan_regrouping(
    scheduler: Scheduler, groups: Sequence[Mapping[str, OptimizerRecord]], metadata: Metadata
) -> Regrouping | None:
    """`groups` has, for each of the optimizer's groups, the records of its parameters by their names."""
    schedules = [
        {name: record.schedules[scheduler.name] for name, record in group.items() if scheduler.name in record.schedules}
        for group in groups
    ]
    stored = [schedule for group in schedules for schedule in group.values()]
    if not stored:
        return None
    own_lists = scheduler.view.group_lists(scheduler.state)
    emptied = _emptied_lists(metadata, scheduler.name)
    count_has_changed = any(schedule.group_count != len(groups) for schedule in stored)

    lists = {}
    is_complete = True
    for path in [path for path in stored[0].items if all(path in schedule.items for schedule in stored)]:
        # A list whose length was the old number of groups, and is now the new one, does not have it by chance.
        follows_count = count_has_changed and path in own_lists
        if path in emptied or follows_count or scheduler.view.goes_by_group(path):
            by_group = [{name: schedule.items[path] for name, schedule in group.items()} for group in schedules]
            lists[path] = _regrouped(f"{scheduler.name}.{path}", by_group, own_lists.get(path))
        elif path in own_lists:
            is_complete = False
    return Regrouping(scheduler, lists, is_complete)


def _regrouped(name: str, groups: Sequence[_ItemsByParameter], own: Sequence[Any] | None) -> list[Any]:
    """A group of which nothing is stored, as a new head's, keeps its own item."""
    items = []
    for number, group in enumerate(groups):
        if group:
            items.append(codec.decode(_agreed_item(name, group)))
        elif own is not None:
            items.append(own[number])
        else:
            raise MismatchError(f"{name} has no item for the new group {number}; leave the scheduler out with ignore=")
    return items


def _agreed_item(name: str, group: _ItemsByParameter) -> Any:
    (first_parameter, first), *others = group.items()
    for parameter, item in others:
        if item != first:
            raise MismatchError(
                f"{first_parameter} and {parameter} are in one parameter group, but were saved with different items "
                f"of {name}; put them in separate groups, or leave the scheduler out with ignore="
            )
    return first
