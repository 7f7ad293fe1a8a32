"""The reading half of a store that a Checkpointer saves into."""

from abc import abstractmethod

from xxhash import xxh3_64_hexdigest

from hyperpar.checkpoint.step_store import StepStore
from hyperpar.errors import DamagedError, NotFoundError
from hyperpar.formats.step_names import read_pointer
from hyperpar.storage import Storage

_FINGERPRINTED_BYTES = 256


class ListedStepStore(StepStore):
    """The directory's listing says which steps there are. A pointer is evidence of the latest, should it go missing."""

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
        """The steps whose save has begun, finished or not, newest first. It takes one listing."""

    @abstractmethod
    def marker(self, step: int) -> tuple[Storage, str]:
        """The directory and the name of the file that a step's save writes last."""

    @abstractmethod
    def is_committed(self, step: int) -> bool:
        """Whether a step's save has finished."""

    def path(self, step: int) -> str:
        return self.storage.path(self.name(step))

    def saved(self) -> list[int]:
        return [step for step in self.begun() if self.is_committed(step)]

    def fingerprint(self, step: int) -> str | None:
        """Text that changes when another checkpoint takes a step's place; None if the step has no marker.

        A native manifest starts with its own checksum, so a short read is enough.
        """
        folder, name = self.marker(step)
        if folder.size(name) is None:
            return None
        try:
            file = folder.open(name)
            start = file.read(0, min(file.size, _FINGERPRINTED_BYTES))
        except NotFoundError:
            return None
        except DamagedError:
            return "unreadable"
        return f"{xxh3_64_hexdigest(start)}-{file.size}"

    def pointed_at(self) -> int | None:
        """None if the pointer is missing, or names no step."""
        return self.parse(read_pointer(self.storage) or "")
