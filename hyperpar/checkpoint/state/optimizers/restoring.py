"""Hands an optimizer what was loaded for it."""

from collections.abc import Mapping
from typing import Any

from hyperpar.checkpoint.state.optimizers.leaves import Leaf, Site
from hyperpar.checkpoint.state.optimizers.planning import Plan, Wanted
from hyperpar.checkpoint.state.optimizers.record import RECORD, STEP, decode_each
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Progress, Restored, Sharded


def restore(plan: Plan, loaded: Mapping[tuple[str, str], Any], shared: Mapping[str, Any]) -> Any:
    """`loaded` is keyed by slot and parameter, and lacks what a partial load left out."""
    view = plan.site.view
    parameters: dict[int, tuple[Mapping[str, Any], Progress]] = {}
    hyperparameters: dict[int, Mapping[str, Any]] = {}
    counters = None
    for position, (state, wanted) in enumerate(zip(view.parameters, plan.wanted, strict=True)):
        name = wanted.place.name
        found = {leaf.slot: loaded[leaf.slot, name] for leaf in wanted.leaves if (leaf.slot, name) in loaded}
        record = wanted.record if plan.is_same_kind else None
        if record is not None and RECORD in found and state.group not in hyperparameters:
            hyperparameters[state.group] = decode_each(record.hyperparameters)
        if found.keys() - {RECORD} or (found and wanted.is_blank):
            step = int(found[STEP]) if STEP in found else None
            details = decode_each(record.details) if record else {}
            parameters[position] = _slots(plan.site, position, wanted, found), Progress(step, details)
            if record is not None and counters is None:
                counters = decode_each(record.counters)
    steps = [progress.step for _, progress in parameters.values() if progress.step is not None]
    is_unused = bool(parameters) and all(plan.wanted[position].is_blank for position in parameters)
    step = max(steps, default=0 if is_unused else None)
    records = (plan.wanted[position].record for position in parameters if counters is None)
    others = next((decode_each(record.counters) for record in records if record is not None), {})
    return view.restore(Restored(parameters, hyperparameters, counters, step, shared, others))


def _slots(site: Site, position: int, wanted: Wanted, found: Mapping[str, Any]) -> dict[str, Any]:
    own = site.view.parameters[position].slots
    if wanted.is_blank:
        leaves = [] if site.view.lazy else [site.leaf(slot, wanted.place, value) for slot, value in own.items()]
        return {leaf.slot: _unwrapped(_zeroed(site, leaf), own[leaf.slot]) for leaf in leaves}
    slots = {}
    for leaf in wanted.leaves:
        if leaf.slot in (RECORD, STEP):
            continue
        if leaf.slot in found:
            slots[leaf.slot] = _unwrapped(found[leaf.slot], own.get(leaf.slot))
        elif leaf.slot in own:
            slots[leaf.slot] = own[leaf.slot]
        elif leaf.value is not None:
            slots[leaf.slot] = _unwrapped(_zeroed(site, leaf), None)
    return slots


def _zeroed(site: Site, leaf: Leaf) -> Any:
    def fill(_: Box, out: Array) -> None:
        out[...] = 0

    view = site.dispatcher.view_tensor(leaf.value)
    return leaf.value if view is None else view.load(fill)


def _unwrapped(value: Any, own: Any) -> Any:
    return value.local if isinstance(value, Sharded) and not isinstance(own, Sharded) else value
