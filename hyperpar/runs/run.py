"""A run's directory, as a job that saves into it sees it."""

from collections.abc import Mapping

from hyperpar.checkpoint.step_store import StepStore, open_stores
from hyperpar.checkpoint.survey import RunView, under_other_names
from hyperpar.errors import InvalidValueError
from hyperpar.formats.native.directory import is_committed
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.storage import Storage


class Run(RunView):
    """A run resumes from the steps of any store, but saves into, and prunes, only its own."""

    own: OwnStepStore

    def __init__(self, storage: Storage, stores: Mapping[str, StepStore]) -> None:
        super().__init__(storage, stores)
        if not isinstance(self.own, OwnStepStore):
            raise InvalidValueError(
                "a plugin has hidden or replaced the run directory called 'hyperpar', into which a Checkpointer saves; "
                "give the plugin's another name, or uninstall it"
            )

    @property
    def other_store_names(self) -> list[str]:
        return [name for name, store in self.stores.items() if store is not self.own]

    def check_is_run(self) -> None:
        if is_committed(self.storage):
            raise InvalidValueError(
                f"{self.storage.location} is one checkpoint, and a Checkpointer expects a run's directory of steps; "
                "give it another directory, and this one as resume's start="
            )


def open_run(storage: Storage, naming: object) -> Run:
    stores = open_stores(storage, naming)
    if naming is not None and not any(isinstance(store, OwnStepStore) for store in stores.values()):
        raise InvalidValueError(f"naming must be a hyperpar.checkpoint.naming.CosmosNaming, found {naming!r:.60}")
    return Run(storage, stores)


def open_run_as_found(storage: Storage) -> Run:
    """For the commands, which are not told how a run names its steps."""
    return Run(storage, under_other_names(RunView(storage, open_stores(storage))).stores)
