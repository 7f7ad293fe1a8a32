"""hyperpar's own run directory: a folder with a native checkpoint for each step."""

import os
from typing import Any

from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest, request_save
from hyperpar.errors import DamagedError
from hyperpar.formats.native import directory
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.reader import NativeReader
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import parse_step_name, step_name
from hyperpar.platform.collectives import Collectives
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.state.capture import capture
from hyperpar.storage import Storage


def open_native_store(storage: Storage, naming: object) -> OwnStepStore | None:
    return NativeStore(storage) if naming is None else None


class NativeStore(OwnStepStore):
    replaces_atomically = True

    def name(self, step: int) -> str:
        return step_name(step)

    def parse(self, name: str) -> int | None:
        return parse_step_name(name)

    def begun(self) -> list[int]:
        steps = (parse_step_name(name) for name in self.storage.names())
        return sorted((step for step in steps if step is not None), reverse=True)

    def is_committed(self, step: int) -> bool:
        return directory.is_committed(self._folder(step))

    def open(self, step: int) -> Reader:
        if not self.is_committed(step):
            raise DamagedError(f"{self.path(step)} was saved, but its {MANIFEST_NAME} is gone")
        return NativeReader(self._folder(step))

    def remove(self, step: int) -> None:
        folder = self._folder(step)
        # A link or a file of that name is someone else's.
        if not os.path.islink(folder.location) and folder.kind() == "directory":
            directory.remove(folder)

    def request_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> SaveRequest:
        return ranks.together(lambda: request_save(capture(state), NativeWriter(self._folder(step)), options))

    def _folder(self, step: int) -> Storage:
        return self.storage.child(step_name(step))
