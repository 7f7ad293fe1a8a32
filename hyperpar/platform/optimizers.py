"""How a backend shows the core an optimizer: state by parameter, in terms that mean the same in every framework."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from hyperpar.layout import Shape
from hyperpar.platform.views import TensorView


class ParameterState(NamedTuple):
    """What an optimizer holds for one parameter."""

    parameter: TensorView | None
    """The core finds it in the state by its identity. None if the optimizer knows only names."""
    slots: Mapping[str, Any]
    """Tensors, views and plain values. Adam's are `exp_avg` and `exp_avg_sq`, and SGD's is `momentum`."""
    name: str | None = None
    group: int = 0
    """Parameters of one group share their hyperparameters."""
    elsewhere: bool = False
    """Whether another rank holds the slots."""


class Progress(NamedTuple):
    step: int | None = None
    """The number of updates that a parameter has had, if the optimizer counts them."""
    details: Mapping[str, Any] = MappingProxyType({})
    """Plain values that only an optimizer of the same kind gets back."""


class Restored(NamedTuple):
    """What a load found. Whatever is absent stays as it is."""

    parameters: Mapping[int, tuple[Mapping[str, Any], Progress]]
    """By position in `OptimizerView.parameters`: all of the parameter's slots, and its progress."""
    hyperparameters: Mapping[int, Mapping[str, Any]]
    """By group."""
    counters: Mapping[str, Any] | None
    """None if the state comes from another kind of optimizer; they then follow from `step`."""
    step: int | None
    """The greatest of the parameters' steps."""
    shared: Mapping[str, Any]
    other_counters: Mapping[str, Any] = MappingProxyType({})
    """Those of another kind of optimizer, for a backend whose counters' names say what they are."""


class OptimizerView(ABC):
    """Making a view reads no data, since the target of a load may have none."""

    kind: str
    """Such as `torch.Adam`. Hyperparameters, counters and details are restored only between equal kinds."""

    parameters: Sequence[ParameterState]

    shared: Mapping[str, Any] = MappingProxyType({})
    """State that belongs to no parameter and is more than a number."""

    fixed: frozenset[str] = frozenset()
    """Hyperparameters that `restore` cannot change. A load is refused if they differ."""

    lazy: bool = False
    """Whether each parameter gets its slots, and a step count of its own, at its first update."""

    @abstractmethod
    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        """Plain values and NumPy arrays. Common names: `lr`, `beta1`, `beta2`, `eps`, `weight_decay`, `momentum`."""

    @abstractmethod
    def progress(self, position: int) -> Progress:
        """Called only on a save."""

    @abstractmethod
    def restore(self, restored: Restored) -> Any:
        """Returns the optimizer: itself, updated, or a new one."""

    def counters(self) -> Mapping[str, Any]:
        """Numbers that belong to no parameter. Called only on a save."""
        return {}

    def needed_slots(self, position: int) -> Sequence[str]:
        """The slots to take from another kind of optimizer. Raises if there is no telling."""
        return list(self.parameters[position].slots)

    def new_slot(self, position: int, shape: Shape | None, dtype: str | None) -> Any:
        """For a lazy optimizer, a tensor to load into. None means: like the parameter, sharding included."""
        raise NotImplementedError

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        """For slots that do not know their own sharding: `slot`, cut as the state's view of its parameter is."""
        return slot
