"""Which of a run's checkpoints to keep."""

import logging
from collections.abc import Container
from dataclasses import dataclass

from hyperpar.errors import HyperparError
from hyperpar.runs.own_store import OwnStepStore

_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Retention:
    newest: int | None
    """How many of the newest steps to keep. None keeps everything."""
    multiples_of: int | None

    def prune(self, store: OwnStepStore, committed: int, damaged: Container[int]) -> None:
        """Removes only what is older than the step just committed. A damaged step does not count as kept."""
        kept_count = 1
        try:
            for step in store.begun():
                if step >= committed:
                    continue
                is_among_newest = self.newest is None or kept_count < self.newest
                is_milestone = self.multiples_of is not None and step % self.multiples_of == 0
                if not store.is_committed(step) or not (is_among_newest or is_milestone):
                    store.remove(step)
                elif is_among_newest and step not in damaged:
                    kept_count += 1
        except HyperparError as error:
            _log.warning("step %d is saved, but older ones could not be removed: %s", committed, error)
