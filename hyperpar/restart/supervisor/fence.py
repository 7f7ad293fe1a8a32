"""Keeps a worker of an earlier generation, on a node that was cut off, from committing a checkpoint."""

import os
import time

import msgspec

from hyperpar.errors import StorageError
from hyperpar.platform import lifecycle

ENVIRONMENT_VARIABLE = "HYPERPAR_FENCE"
_RETRY_SECONDS = 0.2


class Fence(msgspec.Struct):
    url: str
    job_id: str
    generation: int
    patience: float

    def check(self) -> None:
        from hyperpar.restart.supervisor.stores import RedisStore, Unreachable

        store, deadline = RedisStore(self.url, self.job_id), time.monotonic() + self.patience
        while time.monotonic() < deadline:
            try:
                job = store.read()
            except Unreachable:
                job = None
            if job is not None and job.generation == self.generation and job.phase in ("running", "draining"):
                return
            if job is not None and job.generation >= self.generation:
                raise StorageError(
                    f"generation {self.generation} of this job has ended, so it may not commit a checkpoint"
                )
            time.sleep(_RETRY_SECONDS)  # a server that has restarted is behind until a supervisor refills it
        raise StorageError(f"the checkpoint was not committed: Redis did not answer for {self.patience:g} s")


def install_fence() -> None:
    if text := os.environ.get(ENVIRONMENT_VARIABLE):
        lifecycle.commit_guards[ENVIRONMENT_VARIABLE] = msgspec.json.decode(text, type=Fence).check
