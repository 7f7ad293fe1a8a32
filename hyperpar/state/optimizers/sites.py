"""An optimizer at its place in a state, and the slots that become its leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.metadata import NativeOptimizer
from hyperpar.platform import OptimizerView, SchedulerView, Sharded
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import is_plain
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import MASTER_COPY, Form


class Standing(IntEnum):
    """How good a rank's copy of a parameter's slots is. Of the ranks that have the parameter, the best ones count."""

    BLANK = 0
    """The rank has no slots for it."""
    AS_LOADED = 1
    """The rank has not updated them since a load."""
    CURRENT = 2


class Slot(NamedTuple):
    """What an optimizer holds for one parameter under one key."""

    key: str
    place: Place
    form: Form
    value: Any
    nested_names: Sequence[str] = ()
    """In a load, the stored leaves of a slot that is a container."""
    standing: Standing = Standing.CURRENT
    native: NativeOptimizer | None = None
    """In a save, what goes with a record for the sake of exports."""


class Scheduler(NamedTuple):
    """A scheduler in the state."""

    name: str
    view: SchedulerView
    state: Any
    """Its `state_dict`."""


@dataclass(frozen=True)
class OptimizerSite:
    """An optimizer, its name in the state, and where each of its parameters is."""

    name: str
    view: OptimizerView
    places: Sequence[Sequence[Place]]
    dispatcher: Dispatcher
    is_beside_weights: bool = True
    """Whether the state has any weights. If not, the program saves its model elsewhere."""
    schedulers: Sequence[Scheduler] = ()

    def master_copy(self, position: int, place: Place) -> Slot | None:
        """The tensor that the optimizer updates, as a slot, if nothing else in the state holds it."""
        tensor = self.view.parameter_tensor(position) if place.is_outside else None
        return None if tensor is None else self.slot(MASTER_COPY, place, tensor)

    def stores_master_copy(self, position: int) -> bool:
        is_saved_elsewhere = not self.is_beside_weights and self.view.may_belong_to_model(position)
        is_outside = self.places[position][0].is_outside
        return is_outside and not is_saved_elsewhere and self.view.parameter_tensor(position) is not None

    def child_name(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def prefix(self, key: str) -> str:
        """What the names of all parameters' slots with this key start with."""
        return f"{self.child_name(key)}."

    def leaf_name(self, key: str, place: Place) -> str:
        return self.prefix(key) + place.name

    def slot(self, key: str, place: Place, value: Any) -> Slot:
        """Works out a slot's form. A tensor that has its parameter's shape is sharded as the parameter is."""
        parameter = place.view
        if parameter is not None:
            value = self.view.placed(value, parameter)
        view = self.dispatcher.view_tensor(value)
        if view is None and is_plain(value):
            return Slot(key, place, "value", value)
        other_form: Form = "nest" if view is None else "tensor"
        if parameter is None:
            return Slot(key, place, other_form, value)

        # If the parameter is sharded by hand, the optimizer has seen only this rank's shard of it.
        sharded = None if isinstance(value, Sharded) else place.sharded
        if sharded is not None and view is not None and view.shape == parameter.boxes[0].size:
            form: Form = "like_parameter" if view.dtype == parameter.dtype else "tensor"
            return Slot(key, place, form, Sharded(value, sharded.global_shape, sharded.offset))
        if view is not None and (view.shape, view.dtype) == (place.shape, parameter.dtype):
            return Slot(key, place, "like_parameter", value)

        saw_only_a_part = sharded is not None and parameter.boxes[0].size != place.shape
        is_scalar = view is not None and not view.shape
        if saw_only_a_part and not is_scalar:
            raise InvalidValueError(
                f"{key} of {place.name} was computed from one shard and is not shaped like it, so it is no part of "
                "a whole tensor. Store hyperpar.PerRank(optimizer.state_dict()) instead, and after a load, pass its "
                "value to optimizer.load_state_dict"
            )
        return Slot(key, place, other_form, value)
