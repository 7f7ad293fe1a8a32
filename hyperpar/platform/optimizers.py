"""How a backend shows the core an optimizer: state by parameter, in terms that mean the same in every framework."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from hyperpar.layout import Shape
from hyperpar.platform.schedulers import SchedulerView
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
        shared: The loaded form of `OptimizerView.shared`, and of `OptimizerView.extras`.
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

    other_kinds: frozenset[str] = frozenset()
    """More names under which this very optimizer may have been stored, such as that of its wrapper."""

    parameters: Sequence[ParameterState]
    """What the optimizer holds for each of its parameters. A *position* is an index into this."""

    shared: Mapping[str, Any] = MappingProxyType({})
    """State that belongs to no parameter, and is more than a number."""

    extras: Mapping[str, Any] = MappingProxyType({})
    """What the optimizer holds beside its slots, such as a wrapper's counter or an inner optimizer.

    Unlike `shared`, each entry is stored directly under the optimizer's name, and may have grown since the start.
    """

    has_own_state_dict: bool = False
    """Whether the optimizer's own `state_dict` could stand for it, as a wrapper's can.

    A load then uses that for a checkpoint that has nothing by parameter. A parameter that has no name is known by its
    position, as it would be there, where otherwise it is refused.
    """

    fixed: frozenset[str] = frozenset()
    """The hyperparameters that `restore` cannot change. A load is refused if they differ from the stored ones."""

    lazy: bool = False
    """Whether each parameter gets its slots, and a step count of its own, only at its first update."""

    @property
    def group_count(self) -> int:
        """The number of parameter groups. An optimizer whose last group may be empty overrides this."""
        return 1 + max((state.group for state in self.parameters), default=0)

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

    def outline(self) -> str | None:
        """Says how the framework itself arranges this state, so that an export can do the same.

        Returns:
            A JSON text, which a save stores and no load reads. By default there is none.
        """
        return None

    def native_numbers(self, group: int) -> Mapping[str, str]:
        """Says what the framework's own files call a group's hyperparameters, and the optimizer's counters.

        Args:
            group: A `ParameterState.group`.

        Returns:
            The names of those that the framework saves as tensors, by their keys in `hyperparameters` and `counters`.
            By default there are none.
        """
        return {}

    def native_constants(self) -> Mapping[str, Any]:
        """Gives what the framework's own files hold although it is part of the program, such as a table of rates.

        A save records these for an export, if `native_numbers` gives any names. No load restores them.

        Returns:
            NumPy arrays, by their names in those files. By default there are none.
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

    def new_parts(
        self, position: int, key: str, stored: Mapping[str, tuple[Shape, str]], details: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Makes the tensors of a slot that `new_slot` cannot make, such as a list of sharded tensors.

        Args:
            position: The parameter's index in `parameters`.
            key: The slot's name.
            stored: The shape and dtype of each tensor that is stored for the slot, by its path within the slot. The
                path is empty if the slot is itself a tensor.
            details: The parameter's `Progress.details` at the save.

        Returns:
            What to load into, by path. One of them may stand for all the stored tensors under its path. The core makes
            whatever is absent here, which by default is everything.

        Raises:
            HyperparError: The optimizer cannot take such a slot.
        """
        return {}

    def takes_extra(self, key: str) -> bool:
        """Says whether `restore` can take an extra that the optimizer does not have yet.

        Args:
            key: The extra's key at the save.

        Returns:
            By default, `has_own_state_dict`. A stored extra that is not taken counts as unused.
        """
        return self.has_own_state_dict

    def parameter_tensor(self, position: int) -> Any:
        """Gives the tensor that the optimizer updates. If the state lacks it, it is stored as a master copy.

        Args:
            position: The parameter's index in `parameters`.

        Returns:
            A tensor that a load can change in place. With `None`, the default, nothing is stored.
        """
        return None

    def may_belong_to_model(self, position: int) -> bool:
        """Says whether a parameter could be a model's own. A state without any weights stores no copy of it then.

        Args:
            position: The parameter's index in `parameters`.

        Returns:
            By default, `True`.
        """
        return True

    def is_as_loaded(self, position: int) -> bool:
        """Says whether a parameter's slots are still what a load put there. It is called only on a save.

        A load gives the slots to every rank that has the parameter. If only one rank updates them, its copy counts.

        Args:
            position: The parameter's index in `parameters`.

        Returns:
            By default, `False`.
        """
        return False

    def running_state(self, group: int, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Picks the stored hyperparameters that are no settings, but figures that the optimizer keeps as it runs.

        A load restores them even when it is told to leave the hyperparameters alone.

        Args:
            group: A `ParameterState.group`.
            stored: What `hyperparameters` gave at the save.

        Returns:
            Some of `stored`. By default, none.
        """
        return {}

    def view_scheduler(self, value: Any) -> SchedulerView | None:
        """Describes a scheduler of this optimizer, so that its lists follow the parameters into other groups.

        Args:
            value: An object of the state that has a `state_dict`.

        Returns:
            A view of `value`, or `None` if it is not one of this optimizer's schedulers, which is the default.
        """
        return None

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        """Gives a slot its parameter's sharding, in a framework whose slots do not know their own.

        Args:
            slot: One of a parameter's slots.
            parameter: The view of that parameter that the state's model gives.

        Returns:
            A view of the slot that is sharded as `parameter` is. By default, `slot` itself.
        """
        return slot
