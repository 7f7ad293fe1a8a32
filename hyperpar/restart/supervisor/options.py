"""What a supervisor is asked to do."""

from dataclasses import dataclass

from hyperpar.restart.policy import RetryController

_LONG_FACTOR = 10
_LEAST_START_UP_SECONDS = 60.0
_DEFAULT_HANG_SECONDS = 600.0


@dataclass(frozen=True)
class Options:
    command: tuple[str, ...]
    kind: str
    """`script`, `module` or `program`."""
    platform: str | None
    preload: tuple[str, ...]
    fork: bool
    workers: tuple[int, int]
    """The fewest and the most on this node."""
    nodes: tuple[int, int]
    divisor: int
    controller: RetryController
    hang_timeout: float | None
    grace: float
    log_dir: str | None
    rendezvous: str | None
    job_id: str
    node_timeout: float
    rendezvous_timeout: float
    address: str | None
    port: int | None
    role: str

    @property
    def step_limit(self) -> float:
        return self.hang_timeout or _DEFAULT_HANG_SECONDS

    @property
    def slow_limit(self) -> float:
        """For compiling, saving and loading."""
        return _LONG_FACTOR * self.step_limit

    @property
    def start_up_limit(self) -> float | None:
        """A script may never ping, so silence from the start counts only if a timeout was asked for."""
        return self.hang_timeout and max(self.slow_limit, _LEAST_START_UP_SECONDS)
