"""hyperpar's own run directory: a folder with a native checkpoint for each step."""

from typing import Any

from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest, request_save
from hyperpar.errors import DamagedError, MismatchError, NotFoundError
from hyperpar.formats.native import directory
from hyperpar.formats.native.manifest import MANIFEST_NAME, read_manifest
from hyperpar.formats.native.reader import NativeReader
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_record import StepFacts
from hyperpar.formats.step_names import parse_step_name, step_name, wrong_name_fault
from hyperpar.platform.collectives import Collectives
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.state.capture import capture
from hyperpar.storage import Storage
from hyperpar.storage.moving import Guard, move_directory


def open_native_store(storage: Storage, naming: object) -> OwnStepStore | None:
    return NativeStore(storage) if naming is None else None


class NativeStore(OwnStepStore):
    def at(self, storage: Storage) -> OwnStepStore:
        return NativeStore(storage)

    def name(self, step: int) -> str:
        return step_name(step)

    def parse(self, name: str) -> int | None:
        return parse_step_name(name)

    def begun(self) -> list[int]:
        steps = (parse_step_name(name) for name in self.storage.names())
        return sorted((step for step in steps if step is not None), reverse=True)

    def marker(self, step: int) -> tuple[Storage, str]:
        return self._folder(step), MANIFEST_NAME

    def is_committed(self, step: int) -> bool:
        return directory.is_committed(self._folder(step))

    def may_replace(self, step: int) -> bool:
        return not self.is_link(step)

    def open(self, step: int) -> Reader:
        folder = self._folder(step)
        try:
            reader = NativeReader(folder)
        except NotFoundError:
            lost = "it" if folder.kind() is None else f"its {MANIFEST_NAME}"
            raise DamagedError(
                f"{folder.location} was saved, but {lost} is gone. If it was removed in order to go back to an earlier "
                "step, say so with roll_back or `hyperpar rollback`"
            ) from None
        self._check_name(step, reader.metadata.step)
        return reader

    def stored_facts(self, step: int) -> StepFacts | None:
        manifest = read_manifest(self._folder(step)).body
        self._check_name(step, manifest.step)
        return manifest.facts

    def remove(self, step: int) -> None:
        folder = self._folder(step)
        # A link or a file of that name is someone else's.
        if not self.is_link(step) and folder.kind() == "directory":
            directory.remove(folder)

    def move(self, step: int, folder: Storage, guard: Guard) -> None:
        move_directory(self._folder(step), folder.child(step_name(step)), MANIFEST_NAME, guard)

    def request_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> SaveRequest:
        writer = NativeWriter(self._folder(step))
        return ranks.together(lambda: request_save(capture(state, options.ignore), writer, options))

    def _folder(self, step: int) -> Storage:
        return self.storage.child(step_name(step))

    def _check_name(self, step: int, saved_step: int | None) -> None:
        """This is no damage to pass over, since only a person can say which step was meant."""
        fault = wrong_name_fault(self.path(step), saved_step)
        if fault is not None:
            raise MismatchError(fault)
