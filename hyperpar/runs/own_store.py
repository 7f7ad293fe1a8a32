"""A store that a Checkpointer saves into. Other tools' stores are only ever read."""

import os
from abc import abstractmethod
from typing import Any

from hyperpar.checkpoint.listed_store import ListedStepStore
from hyperpar.checkpoint.loading.request import LoadOptions, LoadRequest, request_load
from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_record import StepFacts
from hyperpar.formats.step_names import LATEST_POINTER
from hyperpar.platform.collectives import Collectives
from hyperpar.storage import Storage
from hyperpar.storage.moving import Guard


class OwnStepStore(ListedStepStore):
    """Adds what changes a run: saving, removing and moving its steps."""

    @abstractmethod
    def at(self, storage: Storage) -> "OwnStepStore":
        """A store of the same kind in another directory."""

    @abstractmethod
    def may_replace(self, step: int) -> bool:
        """Whether a step can be saved again, and stay whole throughout."""

    @abstractmethod
    def stored_facts(self, step: int) -> StepFacts | None:
        """What a committed step says of itself, for when the run record does not know it.

        Raises:
            DamagedError: If that cannot be read.
            MismatchError: If the checkpoint is another step's.
            UnsupportedFormatError: If a later release wrote it.
        """

    @abstractmethod
    def remove(self, step: int) -> None:
        """Removes a step, so that a crash on the way leaves it whole or uncommitted."""

    @abstractmethod
    def move(self, step: int, folder: Storage, guard: Guard) -> None:
        """Moves a step into a folder, under the same name. A crash on the way leaves it whole here or there."""

    @abstractmethod
    def request_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> SaveRequest:
        """Says what this rank saves for a step, and where. It is collective."""

    def request_load(self, ranks: Collectives, reader: Reader, state: Any, options: LoadOptions) -> LoadRequest:
        """Says what this rank loads from a checkpoint, which may be any store's. It is collective."""
        return ranks.together(lambda: request_load(ranks, reader, state, options))

    def is_link(self, step: int) -> bool:
        return not self.storage.remote and os.path.islink(self.path(step))

    def point_at(self, step: int) -> None:
        self.storage.publish(LATEST_POINTER, f"{self.name(step)}\n".encode())
