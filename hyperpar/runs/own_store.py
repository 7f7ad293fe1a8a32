"""A store that a Checkpointer saves into. Other tools' stores are only ever read."""

from abc import abstractmethod
from typing import Any

from hyperpar.checkpoint.loading.request import LoadOptions, LoadRequest, request_load
from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest
from hyperpar.checkpoint.step_store import StepStore
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import LATEST_POINTER, read_pointer
from hyperpar.platform.collectives import Collectives
from hyperpar.storage import Storage


class OwnStepStore(StepStore):
    """The directory's listing says which steps there are. A pointer is evidence of the latest, should it go missing.

    Attributes:
        replaces_atomically: Whether a step can be saved again, and stay whole throughout.
    """

    replaces_atomically: bool
    _is_own = True

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def name(self, step: int) -> str:
        """The entry of the directory that stands for a step. The pointer holds this."""

    @abstractmethod
    def parse(self, name: str) -> int | None:
        """The step that an entry stands for, if any."""

    @abstractmethod
    def begun(self) -> list[int]:
        """The steps whose save has begun, finished or not, newest first."""

    @abstractmethod
    def is_committed(self, step: int) -> bool:
        """Whether a step's save has finished."""

    @abstractmethod
    def remove(self, step: int) -> None:
        """Removes a step, so that a crash on the way leaves it whole or uncommitted."""

    @abstractmethod
    def request_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> SaveRequest:
        """Says what this rank saves for a step, and where. It is collective."""

    def request_load(self, ranks: Collectives, reader: Reader, state: Any, options: LoadOptions) -> LoadRequest:
        """Says what this rank loads from a checkpoint, which may be any store's. It is collective."""
        return ranks.together(lambda: request_load(ranks, reader, state, options))

    def path(self, step: int) -> str:
        return self.storage.path(self.name(step))

    def saved(self) -> list[int]:
        # Older steps are pruned only after the pointer has moved on, but it may move again while the steps are listed.
        pointed_at = self.pointed_at()
        steps = [step for step in self.begun() if self.is_committed(step)]
        if pointed_at is not None and pointed_at > max(steps, default=-1):
            steps.insert(0, pointed_at)
        return steps

    def has_pointer(self) -> bool:
        return self.storage.size(LATEST_POINTER) is not None

    def pointed_at(self) -> int | None:
        """None if the pointer is missing, or names no step."""
        return self.parse(read_pointer(self.storage) or "")

    def point_at(self, step: int) -> None:
        self.storage.publish(LATEST_POINTER, f"{self.name(step)}\n".encode())
