"""The decorator that runs a training function again, in the same processes, when any rank fails."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from hyperpar.platform import Platform
from hyperpar.restart.attempt_loop import AttemptLoop, Callback, Callbacks
from hyperpar.restart.policy import RetryController, check_callback

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DEFAULT_MAX_FAILURES = 3


@dataclass(frozen=True)
class Wrapper:
    """Decorates a training function, so that every rank runs it again when any rank raises.

    The wrapper starts the platform, so build the model and the groups inside the function. Each callback takes a
    `FrozenState`, and returns another or None.

    Args:
        initialize: Runs before every attempt. By default, a `RetryController` that allows three failures.
        finalize: Runs after a failed attempt, once its communication is down.
        health_check: Runs before every attempt, and after `finalize`. If it raises, this process ends.
        rank_assignment: Chooses how many ranks are active.
        platform: The platform to start, or its name. By default, the one that `get_platform` chooses.
        timeout: Seconds to wait in a collective.
        restart_timeout: If the ranks have not all come back this many seconds after a fault, this process exits.

    Raises:
        InvalidValueError: If a callback cannot be called, or is a class rather than an instance.

    Examples:
        >>> from hyperpar.restart import current_state
        >>> @Wrapper(initialize=RetryController(max_failures=2), platform="numpy")
        ... def train():
        ...     attempt = current_state().iteration
        ...     if attempt == 0:
        ...         raise RuntimeError("a passing fault")
        ...     return f"finished in attempt {attempt}"
        >>> train()
        'finished in attempt 1'
    """

    _: KW_ONLY
    initialize: Callback | None = None
    finalize: Callback | None = None
    health_check: Callback | None = None
    rank_assignment: Callback | None = None
    platform: str | Platform | None = None
    timeout: float = 1800.0
    restart_timeout: float = 120.0

    def __post_init__(self) -> None:
        for callback in (self.initialize, self.finalize, self.health_check, self.rank_assignment):
            if callback:
                check_callback(callback)

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Wraps a training function.

        Args:
            function: The training. It starts from its beginning in every attempt.

        Returns:
            A function with the same arguments, which every rank must call. It returns what `function` returned in the
            attempt that succeeded, or None on a spare. It raises `RestartAbort` when `initialize` gives up.
        """

        @wraps(function)
        def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            loop = AttemptLoop(self._callbacks(), self.platform, self.timeout, self.restart_timeout)
            result = loop.run(lambda: function(*args, **kwargs))
            return cast(Result, result)

        return wrapped

    def _callbacks(self) -> Callbacks:
        return Callbacks(
            initialize=self.initialize or RetryController(max_failures=_DEFAULT_MAX_FAILURES),
            finalize=self.finalize,
            health_check=self.health_check,
            rank_assignment=self.rank_assignment,
        )
