"""Which of a run's checkpoints to keep."""

import logging
from collections.abc import Container
from dataclasses import dataclass

from hyperpar.checkpoint.run.steps import Steps
from hyperpar.errors import HyperparError

_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Retention:
    last: int | None
    """None keeps everything."""
    every: int | None

    def prune(self, steps: Steps, committed: int, damaged: Container[int]) -> None:
        """Removes only what is older than the step just committed. Unfinished and damaged steps do not count."""
        kept = 1
        try:
            for step in steps.begun():
                if step >= committed:
                    continue
                if not steps.is_committed(step):
                    steps.remove(step)
                elif self.last is None or kept < self.last:
                    kept += step not in damaged
                elif self.every is None or step % self.every:
                    steps.remove(step)
        except HyperparError as error:
            _log.warning("step %d is saved, but older ones could not be removed: %s", committed, error)
