"""An optimizer at its place in a state, and the slots that become its leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.platform import OptimizerView, Sharded
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.state.containers import is_plain
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import Form


class Slot(NamedTuple):
    """What an optimizer holds for one parameter under one key."""

    key: str
    place: Place
    form: Form
    value: Any
    nested_names: Sequence[str] = ()
    """In a load, the stored leaves of a slot that is a container."""


@dataclass(frozen=True)
class OptimizerSite:
    """An optimizer, its name in the state, and where each of its parameters is."""

    name: str
    view: OptimizerView
    places: Sequence[Sequence[Place]]
    dispatcher: Dispatcher

    def prefix(self, key: str) -> str:
        """What the names of all parameters' slots with this key start with."""
        return f"{self.name}.{key}." if self.name else f"{key}."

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
                "a whole tensor. Store hyperpar.PerRank(optimizer.state_dict()) instead"
            )
        return Slot(key, place, other_form, value)
