"""Whether to try again, and when."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.restart.state import FrozenState

_HEALTHY_SECONDS = 60.0  # an attempt that lasts this long starts the back-off afresh


class RestartAbort(BaseException):
    """Ends the job. It is no `Exception`, so it causes no restart."""


class Initialize(ABC):
    """Runs at the start of every attempt. An `Exception` from it causes a restart; anything else ends the job."""

    @abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


@dataclass(frozen=True)
class RetryController(Initialize):
    """Raises `RestartAbort` at any of its limits, and otherwise waits out the back-off.

    Args:
        max_iterations: Attempts, the first included.
        max_failures: Restarts after a fault in the job. Pre-emptions do not count.
        max_preemptions: Restarts after SIGTERM, a lost node or a resize.
        window_seconds: Those two budgets count only this far back.
        backoff_seconds: The wait after a second quick failure in a row. It doubles with each further one.
    """

    max_iterations: int | None = None
    min_world_size: int = 1
    min_active_world_size: int = 1
    _: KW_ONLY
    max_failures: int | None = None
    max_preemptions: int | None = None
    window_seconds: float | None = None
    backoff_seconds: float = 0.5
    max_backoff_seconds: float = 30.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_optional = name in ("max_iterations", "max_failures", "max_preemptions", "window_seconds")
            if not (value is None and is_optional) and not (isinstance(value, int | float) and value >= 0):
                raise InvalidValueError(f"{name} must be a number, 0 or more; found {value!r}")

    def __call__(self, state: FrozenState) -> FrozenState:
        self.check(state)
        time.sleep(self.delay(state))
        return state

    def check(self, state: FrozenState) -> None:
        if self.max_iterations is not None and state.iteration >= self.max_iterations:
            raise RestartAbort(f"iteration {state.iteration} has reached max_iterations={self.max_iterations}")
        for name in ("world_size", "active_world_size"):
            if (size := getattr(state, name)) < (least := getattr(self, f"min_{name}")):
                raise RestartAbort(f"{name} {size} is below min_{name}={least}")
        window = self.window_seconds
        recent = [
            restart for restart in state.history if window is None or state.history[-1].time - restart.time <= window
        ]
        for kind, limit in (("failures", self.max_failures), ("preemptions", self.max_preemptions)):
            count = sum(restart.is_preemption == (kind == "preemptions") for restart in recent)
            if limit is not None and count > limit:
                within = "" if window is None else f" within {window:g} s"
                raise RestartAbort(f"{kind}{within}: {count}, which is more than max_{kind}={limit}")

    def delay(self, state: FrozenState) -> float:
        quick = takewhile(
            lambda end: not end.is_preemption and end.attempt_seconds < _HEALTHY_SECONDS, state.history[::-1]
        )
        count = len(list(quick))
        return 0.0 if count < 2 else min(self.max_backoff_seconds, self.backoff_seconds * 2.0 ** min(count - 2, 64))


class Compose:
    """`Compose(a, b, c)` runs c, then b, then a, each on what the one before returned."""

    def __init__(self, *steps: Callable[[Any], Any]) -> None:
        if odd := [step for step in steps if not callable(step) or isinstance(step, type)]:
            raise InvalidValueError(
                f"expected steps to call with a state, such as RetryController(3); found {odd[0]!r}"
            )
        self._steps = steps

    def __call__(self, state: Any) -> Any:
        for step in reversed(self._steps):
            result = step(state)
            state = state if result is None else result
        return state
