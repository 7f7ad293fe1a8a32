"""The directory of a run: a checkpoint for each saved step, and a pointer to the latest."""

import os
from typing import Any

from hyperpar.checkpoint.format.manifest import MANIFEST_NAME
from hyperpar.checkpoint.format.reader import NativeSource
from hyperpar.checkpoint.loading.load import Load, LoadOptions
from hyperpar.checkpoint.naming import LATEST_POINTER, parse_step_name, step_name
from hyperpar.checkpoint.saving import directory
from hyperpar.checkpoint.saving.save import Save, SaveOptions
from hyperpar.checkpoint.source import Source
from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.platform.collectives import Collectives
from hyperpar.storage import Storage

_MAX_POINTER_BYTES = 256


class Steps:
    """The listing says which steps there are. The pointer is evidence that one was saved, should it go missing."""

    replaces_atomically = True

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def name(self, step: int) -> str:
        return step_name(step)

    def path(self, step: int) -> str:
        return self.storage.path(self.name(step))

    def check_is_run(self) -> None:
        if directory.is_committed(self.storage):
            raise InvalidValueError(
                f"{self.storage.location} is one checkpoint, and a Checkpointer expects a run's directory of steps; "
                "give it another directory, and this one as resume's start="
            )

    def begun(self) -> list[int]:
        """Newest first, finished or not."""
        return sorted((step for step in map(parse_step_name, self.storage.names()) if step is not None), reverse=True)

    def is_committed(self, step: int) -> bool:
        return directory.is_committed(self.storage.child(self.name(step)))

    def open(self, step: int) -> Source:
        if not self.is_committed(step):
            raise DamagedError(f"{self.path(step)} was saved, but its {MANIFEST_NAME} is gone")
        return NativeSource(self.storage.child(self.name(step)))

    def begin_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> Save:
        return Save(ranks, self.storage.child(self.name(step)), state, options)

    def begin_load(self, ranks: Collectives, source: Source, state: Any, options: LoadOptions) -> Load:
        return Load(ranks, lambda: source, state, options)

    def remove(self, step: int) -> None:
        storage = self.storage.child(self.name(step))
        # Someone else made a link, or a file, of that name.
        if not os.path.islink(storage.location) and storage.kind() == "directory":
            directory.remove(storage)

    def has_pointer(self) -> bool:
        return self.storage.size(LATEST_POINTER) is not None

    def pointed_at(self) -> int | None:
        """None if the pointer is missing, or names no step."""
        if not self.has_pointer():
            return None
        file = self.storage.open(LATEST_POINTER)
        return self.parse(file.read(0, min(file.size, _MAX_POINTER_BYTES)).decode("utf-8-sig", "replace").strip())

    def parse(self, name: str) -> int | None:
        return parse_step_name(name)

    def point_at(self, step: int) -> None:
        self.storage.publish(LATEST_POINTER, f"{self.name(step)}\n".encode())

    def saved(self) -> list[int]:
        """The steps that should be whole, newest first."""
        pointed_at = self.pointed_at()
        steps = {step for step in self.begun() if self.is_committed(step)}
        # Older steps are pruned only after the pointer has moved on, but it may have moved since it was read.
        if pointed_at is not None and pointed_at > max(steps, default=-1):
            steps.add(pointed_at)
        return sorted(steps, reverse=True)
