"""The interface between hyperpar's core and a framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Shape
from hyperpar.platform import codec
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.launchers import Launch, detect_launch
from hyperpar.platform.optimizers import OptimizerView
from hyperpar.platform.views import Branch, TensorView


@dataclass(frozen=True)
class Group:
    """The processes that share one node of the process-group tree with this one."""

    name: str
    ranks: tuple[int, ...]
    """Their ranks in the whole job, ascending."""
    native: Any = None
    """What the framework's collectives take: a `ProcessGroup`, mesh axis names, or a group name."""


@dataclass(frozen=True)
class ProcessGroups:
    """A process-group tree, built on a framework. Index it by node name."""

    config: ProcessGroupConfig
    """The tree, with every size filled in."""
    groups: Mapping[str, Group]
    mesh: Any = None
    """The framework's mesh over the tree's leaves."""

    def __getitem__(self, name: str) -> Group:
        if name not in self.groups:
            raise InvalidValueError(f"there is no group {name!r}; the tree has: {', '.join(self.groups)}")
        return self.groups[name]


class Platform(ABC):
    """A backend implements the abstract members; the others are built on them."""

    name: ClassVar[str]

    runs_scheduler: ClassVar[bool] = False
    """Whether `start` has work for a launcher's scheduler process. If not, `init` ends that process."""

    restarts_in_process: ClassVar[bool] = False
    """Whether a job of several processes can `start` again after `abandon`."""

    @abstractmethod
    def start(self, launch: Launch, timeout: float) -> None:
        """Starts the distributed runtime. Called only while `membership` is None, and for a world of one too."""

    @abstractmethod
    def stop(self) -> None:
        """Stops what `start` started. A runtime that the user started is left alone."""

    @abstractmethod
    def membership(self) -> tuple[int, int] | None:
        """(rank, world size) if the distributed runtime is up, whoever started it. Must not start anything."""

    @abstractmethod
    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        """Every member's bytes, of any lengths, in rank order. Called by the members alone, if there are several."""

    @abstractmethod
    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        """Builds a group for every node of the tree, inferring one size if it is open. Collective."""

    @abstractmethod
    def named_parameters(self, model: Any) -> Iterator[tuple[str, Any]]:
        """(name, tensor) pairs, without the prefixes that wrappers add. A tied parameter appears once."""

    @abstractmethod
    def view_tensor(self, value: Any) -> TensorView | None:
        """A view of `value` if it is one of this framework's tensors."""

    @abstractmethod
    def expand(self, value: Any) -> Branch | None:
        """The contents of `value` if it is one of this framework's containers, such as a model."""

    @abstractmethod
    def new_tensor(self, shape: Shape, dtype: str) -> Any:
        """An unsharded tensor to load into."""

    @abstractmethod
    def devices(self) -> list[str]:
        """A description of each device that this process can use."""

    def view_optimizer(self, value: Any) -> OptimizerView | None:
        """A view of `value` if it is one of this framework's optimizers. Without one, it is an ordinary container."""
        return None

    def abandon(self) -> None:
        """Leaves the job after a fault, so that the other ranks' collectives fail, and frees cached device memory."""
        self.stop()

    def may_fork(self) -> bool:
        """Whether this process has only imported the framework, so that a forked copy can use it."""
        return False

    def after_fork(self) -> None:  # noqa: B027
        """Makes a forked worker like a new process, as by reseeding the default generator."""

    def get_rank(self, group: Group | None = None) -> int:
        """This process's position in the job, or in `group`."""
        rank = self._place()[0]
        return rank if group is None else _checked(group).ranks.index(rank)

    def get_world_size(self, group: Group | None = None) -> int:
        """The number of processes in the job, or in `group`."""
        return self._place()[1] if group is None else len(_checked(group).ranks)

    def all_gather_object(self, obj: Any, group: Group | None = None) -> list[Any]:
        """Every rank's `obj`, in rank order. It may nest plain values and NumPy arrays; nothing is pickled."""
        return [codec.loads(data) for data in Collectives(self, group).gather_from(lambda: codec.dumps(obj))]

    def barrier(self, group: Group | None = None) -> None:
        """Returns once every rank has called it."""
        self.all_gather_object(None, group)

    def _place(self) -> tuple[int, int]:
        """Before the runtime is up, the launcher's word counts, so that no rank mistakes itself for a lone rank 0."""
        membership = self.membership()
        if membership is not None:
            return membership
        launch = detect_launch()
        return launch.rank, launch.world_size

    def __repr__(self) -> str:
        return f"<hyperpar platform {self.name!r}>"


def _checked(group: Group) -> Group:
    if not isinstance(group, Group):
        raise PlatformError(f"expected a group, found {group!r}; take one from platform.build_groups(config)[name]")
    return group
