"""The interface of a store of steps, and how a plugin declares a kind of run directory.

It is defined here, below the runs themselves, because `load` and `read` accept a run's directory too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperpar.formats.reader import Reader
from hyperpar.hooks.plugins import declared_by_name
from hyperpar.storage import Storage

AS_FOUND = object()
"""The naming with which a program that only looks at a run opens it, if the run does not have the native names."""


class StepStore(ABC):
    """The steps that one tool keeps in a run's directory.

    One rank calls `saved`, and then every rank calls `open` on a store of its own. No method may communicate.
    """

    @abstractmethod
    def saved(self) -> Sequence[int]:
        """Lists the steps. Those whose save did not finish are left out.

        Returns:
            The steps, in any order. There are none if the directory is another tool's, or does not exist.
        """

    @abstractmethod
    def open(self, step: int) -> Reader:
        """Opens a step's checkpoint.

        Args:
            step: One of `saved`.

        Returns:
            Its reader.

        Raises:
            DamagedError: If it is not whole. A resume then tries the step before it.
        """

    @abstractmethod
    def path(self, step: int) -> str:
        """Says where a step is, for messages.

        Args:
            step: The step.

        Returns:
            Its path.
        """

    def stands_for_directory(self) -> bool:
        """Says whether `load` and `read` take the run's directory to mean its latest step. `resume` always does.

        Returns:
            True, unless the directory is also a checkpoint in its own right. It is asked after `saved`.
        """
        return True


@dataclass(frozen=True)
class RunDirectory:
    """A way to lay out a run's steps. A plugin declares it through the hook `hyperpar_run_directories`.

    Args:
        name: What the layout is called.
        open: Takes the run's directory and the `naming` that was given to the `Checkpointer`, which is usually None.
            It returns a store, or None if the layout does not apply. It need not look at the directory, since a store
            that finds no steps does no harm.
    """

    name: str
    open: Callable[[Storage, object], StepStore | None]


class SavedStep(NamedTuple):
    step: int
    store_name: str


def open_stores(storage: Storage, naming: object = None) -> dict[str, StepStore]:
    """Every store that applies to a directory, by name, in pluggy's order."""
    stores = {}
    for name, layout in declared_by_name("hyperpar_run_directories", RunDirectory).items():
        store = layout.open(storage, naming)
        if store is not None:
            stores[name] = store
    return stores
