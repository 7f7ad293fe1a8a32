"""The steps that other tools have saved into a run's directory. They are read, and never changed."""

from collections.abc import Sequence

from hyperpar.checkpoint.step_store import StepStore
from hyperpar.errors import DamagedError
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.huggingface.reading import has_weights_of_its_own
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_record import RECORD_NAME, SET_ASIDE_NAME
from hyperpar.formats.step_names import LATEST_POINTER, parse_step_name
from hyperpar.storage import Storage


def open_other_tools_store(storage: Storage, naming: object) -> StepStore:
    return OtherToolsStore(storage)


class OtherToolsStore(StepStore):
    """All the built-in tools share one store, so that a look at a run lists its directory once for them all."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._found: dict[int, FoundStep] = {}

    def saved(self) -> list[int]:
        names = self._storage.names()
        self._found = {} if _is_all_our_own(names) else _find_steps(self._storage, names)
        return list(self._found)

    def open(self, step: int) -> Reader:
        found = self._look_up(step)
        if found is None:
            raise DamagedError(f"step {step} has gone from {self._storage.location}")
        return found.open()

    def path(self, step: int) -> str:
        found = self._look_up(step)
        return self._storage.path(found.entry) if found is not None and found.entry else self._storage.location

    def stands_for_directory(self) -> bool:
        """A trainer may save the finished model beside its steps, and a load of the directory means that model."""
        entries = {found.entry for found in self._found.values()}
        return not has_weights_of_its_own([name for name in self._storage.names() if name not in entries])

    def _look_up(self, step: int) -> FoundStep | None:
        """Only one rank has listed the steps, so the others look for themselves."""
        if step not in self._found:
            self.saved()
        return self._found.get(step)


def _is_all_our_own(names: Sequence[str]) -> bool:
    """Orbax can be told to name its steps as hyperpar does, so those count as ours only beside our pointer."""
    has_pointer = LATEST_POINTER in names
    others = (name for name in names if name not in (LATEST_POINTER, RECORD_NAME, SET_ASIDE_NAME))
    return all(has_pointer and parse_step_name(name) is not None for name in others)


def _find_steps(storage: Storage, names: Sequence[str]) -> dict[int, FoundStep]:
    # This imports every format, which would slow down the restart of a run that needs none of them.
    from hyperpar.formats.step_finders import STEP_FINDERS

    found: dict[int, FoundStep] = {}
    for find_steps in STEP_FINDERS:
        for candidate in find_steps(storage, names):
            found.setdefault(candidate.step, candidate)
    return found
