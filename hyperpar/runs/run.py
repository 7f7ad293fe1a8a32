"""A run's directory, with the stores of steps that it holds."""

import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass

from hyperpar.checkpoint.step_store import SavedStep, StepStore, newest_first, open_stores
from hyperpar.errors import AlreadyExistsError, InvalidValueError
from hyperpar.formats.native.directory import is_committed
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.storage import Storage

_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Run:
    """A run resumes from the steps of any store, but saves into, and prunes, only its own."""

    stores: Mapping[str, StepStore]
    own: OwnStepStore

    def survey(self) -> list[SavedStep]:
        """The steps that should be whole, newest first. One rank calls it, and warns of unfinished ones."""
        self._check_is_run()
        saved = newest_first(self.stores)
        newest = saved[0].step if saved else -1
        for step in self.own.begun():
            if step > newest:
                _log.warning("passing over %s, whose save did not finish", self.own.path(step))
        return saved

    def check_may_save(self, step: int, own_step: int | None, damaged: Container[int]) -> None:
        """Refuses a step if it, or a later one, is there from another job. That one would win the next resume.

        Args:
            step: The step to be saved.
            own_step: The step that this job last saved or resumed from, which it may save again.
            damaged: The steps that a resume passed over.
        """
        self._check_is_run()
        first_in_the_way = step + 1 if step == own_step else step
        for store in self.stores.values():
            # Asking whether a step is committed costs a request, so the own store is asked only about later ones.
            candidates = self.own.begun() if store is self.own else store.saved()
            for other in candidates:
                if other < first_in_the_way or other in damaged:
                    continue
                if store is not self.own or self.own.is_committed(other):
                    raise AlreadyExistsError(
                        f"cannot save step {step}: {store.path(other)} is already there. Resume from it, or give "
                        "this run a directory of its own"
                    )

    def _check_is_run(self) -> None:
        storage = self.own.storage
        if is_committed(storage):
            raise InvalidValueError(
                f"{storage.location} is one checkpoint, and a Checkpointer expects a run's directory of steps; "
                "give it another directory, and this one as resume's start="
            )


def open_run(storage: Storage, naming: object) -> Run:
    stores = open_stores(storage, naming)
    for store in stores.values():
        if isinstance(store, OwnStepStore):
            return Run(stores, store)
    if naming is None:
        raise InvalidValueError(
            "a plugin has hidden or replaced the run directory called 'hyperpar', into which a Checkpointer saves; "
            "give the plugin's another name, or uninstall it"
        )
    raise InvalidValueError(f"naming must be a hyperpar.checkpoint.naming.CosmosNaming, found {naming!r:.60}")
