"""The leaves that an optimizer adds to a state, and what a save puts in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from hyperpar.checkpoint.state.containers import is_plain
from hyperpar.checkpoint.state.optimizers.naming import Place
from hyperpar.checkpoint.state.optimizers.record import RECORD, SHARED, STEP, Form, Record, encode_each, record_text
from hyperpar.errors import InvalidValueError
from hyperpar.platform import OptimizerView, Sharded
from hyperpar.platform.dispatch import Dispatcher


class Leaf(NamedTuple):
    slot: str
    place: Place
    form: Form
    value: Any


@dataclass(frozen=True)
class Site:
    """An optimizer in a state."""

    name: str
    view: OptimizerView
    places: Sequence[Sequence[Place]]
    dispatcher: Dispatcher

    def prefix(self, slot: str) -> str:
        return f"{self.name}.{slot}." if self.name else f"{slot}."

    def leaf(self, slot: str, place: Place, value: Any) -> Leaf:
        """A tensor that has its parameter's shape is sharded as the parameter is."""
        if place.view is not None:
            value = self.view.placed(value, place.view)
        view, sharded = self.dispatcher.view_tensor(value), place.sharded
        if view is None and is_plain(value):
            return Leaf(slot, place, "value", value)
        if view is not None and place.view is not None:
            if sharded is not None and not isinstance(value, Sharded) and view.shape == place.view.boxes[0].size:
                form: Form = "like_parameter" if view.dtype == place.view.dtype else "tensor"
                return Leaf(slot, place, form, Sharded(value, sharded.global_shape, sharded.offset))
            if (view.shape, view.dtype) == (place.shape, place.view.dtype):
                return Leaf(slot, place, "like_parameter", value)
        is_split = sharded is not None and place.view is not None and place.view.boxes[0].size != place.shape
        if is_split and not isinstance(value, Sharded) and (view is None or view.shape):
            raise InvalidValueError(
                f"{slot} of {place.name} was computed from one shard and is not shaped like it, so it is no part of "
                "a whole tensor. Store hyperpar.PerRank(optimizer.state_dict()) instead"
            )
        return Leaf(slot, place, "nest" if view is None else "tensor", value)


def saved_leaves(site: Site) -> list[Leaf]:
    view = site.view
    counters, has_groups = encode_each(view.counters()), view.lazy and any(state.group for state in view.parameters)

    @cache
    def text(group: int, forms: tuple[tuple[str, Form], ...], details: tuple[tuple[str, Any], ...]) -> str:
        hyperparameters = encode_each(view.hyperparameters(group))
        record = Record(view.kind, hyperparameters, dict(forms), counters, encode_each(dict(details)))
        record.group = group if has_groups else None
        return record_text(record)

    leaves = []
    for position, (state, (place, *_)) in enumerate(zip(view.parameters, site.places, strict=True)):
        if state.elsewhere:
            continue
        _check_slot_names(state.slots)
        step, details = view.progress(position)
        own = [site.leaf(slot, place, value) for slot, value in state.slots.items()]
        if step is not None:
            own.append(Leaf(STEP, place, "value", step))
        forms = tuple((leaf.slot, leaf.form) for leaf in own)
        leaves += [*own, Leaf(RECORD, place, "value", text(state.group, forms, tuple(details.items())))]
    return leaves


def _check_slot_names(slots: Mapping[str, Any]) -> None:
    for slot in slots:
        if type(slot) is not str or slot in (RECORD, STEP, SHARED):
            raise InvalidValueError(
                f"the optimizer has a slot called {slot!r}; expected a string other than {RECORD!r}, {STEP!r} and "
                f"{SHARED!r}. Store optimizer.state_dict() instead"
            )
