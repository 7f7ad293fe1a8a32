"""How a backend shows the core an optimizer: state by parameter, in terms that mean the same in every framework."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from hyperpar.layout import Shape
from hyperpar.platform.views import TensorView

# hyperpar's own names for the slots that mean the same in every framework. Checkpoints store them.
FIRST_MOMENT = "exp_avg"
SECOND_MOMENT = "exp_avg_sq"
MOMENTUM = "momentum"


class ParameterState(NamedTuple):
    """What an optimizer holds for one parameter.

    Attributes:
        parameter: A view of the parameter, by whose `identity` the core finds it in the state. It is `None` if the
            optimizer knows only names.
        slots: The tensors, views and plain values that it holds, under hyperpar's names where there are any. Those are
            `exp_avg` and `exp_avg_sq` for Adam, and `momentum` for SGD.
        name: The parameter's name, if the optimizer knows it.
        group: The number of the parameter's group. Parameters of one group share their hyperparameters.
        elsewhere: Whether another rank holds the slots.
    """

    parameter: TensorView | None
    slots: Mapping[str, Any]
    name: str | None = None
    group: int = 0
    elsewhere: bool = False


class Progress(NamedTuple):
    """How far an optimizer has got with one parameter.

    Attributes:
        step: The number of updates that the parameter has had, if the optimizer counts them.
        details: Plain values that only an optimizer of the same kind gets back.
    """

    step: int | None = None
    details: Mapping[str, Any] = MappingProxyType({})


class Restored(NamedTuple):
    """What a load found for an optimizer. Whatever is absent here stays as it is.

    Attributes:
        parameters: All of a parameter's slots and its progress, by its position in `OptimizerView.parameters`.
        hyperparameters: The hyperparameters, by the number of their group.
        counters: What `OptimizerView.counters` gave at the save. It is `None` if another kind of optimizer was saved,
            and the counters must then be worked out from `step`.
        step: The greatest of the parameters' steps.
        shared: The loaded form of `OptimizerView.shared`.
        other_counters: The counters of another kind of optimizer, for a backend that can tell their meaning from their
            names.
    """

    parameters: Mapping[int, tuple[Mapping[str, Any], Progress]]
    hyperparameters: Mapping[int, Mapping[str, Any]]
    counters: Mapping[str, Any] | None
    step: int | None
    shared: Mapping[str, Any]
    other_counters: Mapping[str, Any] = MappingProxyType({})


class OptimizerView(ABC):
    """One optimizer as this process sees it. Making a view reads no data, since the target of a load may have none.

    A subclass sets `kind` and `parameters`, and implements the abstract methods. The other members are optional.

    A save stores the slots, and what `hyperparameters`, `progress` and `counters` give. A load chooses the tensors to
    fill with the help of `needed_slots` and `new_slot`, fills them, and then calls `restore`.
    """

    kind: str
    """The backend's name and the algorithm's, such as `toy.Adam`.

    Hyperparameters, counters and details are restored only between optimizers of one kind.
    """

    parameters: Sequence[ParameterState]
    """What the optimizer holds for each of its parameters. A *position* is an index into this."""

    shared: Mapping[str, Any] = MappingProxyType({})
    """State that belongs to no parameter, and is more than a number."""

    fixed: frozenset[str] = frozenset()
    """The hyperparameters that `restore` cannot change. A load is refused if they differ from the stored ones."""

    lazy: bool = False
    """Whether each parameter gets its slots, and a step count of its own, only at its first update."""

    @abstractmethod
    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        """Gives one group's hyperparameters.

        Args:
            group: A `ParameterState.group`.

        Returns:
            Plain values and NumPy arrays. Use the names `lr`, `beta1`, `beta2`, `eps`, `weight_decay` and `momentum`
            where they apply.
        """

    @abstractmethod
    def progress(self, position: int) -> Progress:
        """Says how far one parameter has got. It is called only on a save, so it may read data.

        Args:
            position: The parameter's index in `parameters`.

        Returns:
            The parameter's progress.
        """

    @abstractmethod
    def restore(self, restored: Restored) -> Any:
        """Puts what a load found into the optimizer.

        Args:
            restored: What was found.

        Returns:
            The optimizer: the same one, updated, or a new one.
        """

    def counters(self) -> Mapping[str, Any]:
        """Gives the numbers that belong to no parameter. It is called only on a save, so it may read data.

        Returns:
            The numbers by name. By default there are none.
        """
        return {}

    def needed_slots(self, position: int) -> Sequence[str]:
        """Says which slots to take from the checkpoint of another kind of optimizer.

        Args:
            position: The parameter's index in `parameters`.

        Returns:
            The slots' names. By default, they are those that the parameter has now.

        Raises:
            HyperparError: There is no telling which slots this optimizer needs.
        """
        return list(self.parameters[position].slots)

    def new_slot(self, position: int, shape: Shape | None, dtype: str | None) -> Any:
        """Makes a tensor to load a slot into. A `lazy` optimizer's view must implement it.

        Args:
            position: The parameter's index in `parameters`.
            shape: The slot's shape, or `None` for the parameter's shape and sharding.
            dtype: The slot's dtype, or `None` for the parameter's.

        Returns:
            One of the framework's tensors, with any contents.
        """
        raise NotImplementedError

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        """Gives a slot its parameter's sharding, in a framework whose slots do not know their own.

        Args:
            slot: One of a parameter's slots.
            parameter: The view of that parameter that the state's model gives.

        Returns:
            A view of the slot that is sharded as `parameter` is. By default, `slot` itself.
        """
        return slot
