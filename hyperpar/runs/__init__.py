"""A training run's checkpoints: when to save, what to keep, and where to resume.

`Checkpointer` is exported from `hyperpar`. A plugin adds a kind of run directory with the names here.
"""

from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.step_store import RunDirectory, StepStore

__all__ = ["RunDirectory", "StepStore", "open_checkpoint"]
