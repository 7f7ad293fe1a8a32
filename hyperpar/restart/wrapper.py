"""Runs a training function again, in the same processes, when any rank fails."""

import faulthandler
import gc
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import msgspec

from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.platform import Platform, get_platform, init, lifecycle
from hyperpar.platform.addresses import free_ports
from hyperpar.platform.launchers import Launch, detect_launch
from hyperpar.platform.narrowing import announced, narrowed
from hyperpar.restart.assignment import with_active_size
from hyperpar.restart.causes import Cause, cause_of, first_cause
from hyperpar.restart.heartbeat import begin_again
from hyperpar.restart.policy import Compose, RestartAbort, RetryController
from hyperpar.restart.state import FrozenState, Mode, Restart

P = ParamSpec("P")
T = TypeVar("T")
Step = Callable[[FrozenState], FrozenState | None]
_SPARES_PATIENCE = 20 * 86400.0
_log = logging.getLogger("hyperpar")
_states: list[FrozenState] = []


def current_state() -> FrozenState:
    """The state of the attempt that is running; outside a `Wrapper`, what the launcher says."""
    if _states:
        return _states[-1]
    launch = detect_launch()
    return FrozenState(launch.rank, launch.world_size, iteration=launch.attempt, mode=Mode.ACTIVE)


@dataclass(frozen=True)
class Wrapper:
    """Decorates a training function, and starts the platform for it. On a spare, the function returns None.

    Args:
        initialize: Runs before every attempt. By default, a `RetryController` that allows three failures.
        finalize: Runs after a failed attempt, once its communication is down.
        health_check: Runs before every attempt, and after `finalize`. If it raises, this process ends.
        rank_assignment: Chooses how many ranks are active.
        timeout: Seconds to wait in a collective.
        restart_timeout: If the ranks have not all come back this long after a fault, this process exits.
    """

    _: KW_ONLY
    initialize: Step | None = None
    finalize: Step | None = None
    health_check: Step | None = None
    rank_assignment: Step | None = None
    platform: str | Platform | None = None
    timeout: float = 1800.0
    restart_timeout: float = 120.0

    def __post_init__(self) -> None:
        Compose(*filter(None, (self.initialize, self.finalize, self.health_check, self.rank_assignment)))

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            return cast(T, _Attempts(self).run(lambda: function(*args, **kwargs)))

        return wrapped


class _Attempts:
    def __init__(self, options: Wrapper) -> None:
        self._options, self._launch = options, detect_launch()
        try:
            self._platform = init(get_platform(options.platform), timeout=options.timeout)
        except PlatformError:
            if self._launch.world_size > 1 or options.platform is not None:
                raise
            self._platform = get_platform("numpy")  # alone, there is nothing to rebuild, so no need to choose
        self._whole = FrozenState(self._platform.get_rank(), self._platform.get_world_size())
        self._ports: list[int] = []

    def run(self, function: Callable[[], Any]) -> Any:
        options = self._options
        self._compare(None)
        while True:
            state, began = self._assigned(), time.monotonic()
            has_spares = state.active_world_size < state.world_size
            _apply(options.health_check, state)
            result, error = self._attempt(state, function, has_spares)
            if error is None and not has_spares and self._platform.membership() is not None:
                try:
                    self._platform.barrier()
                    return result
                except Exception as other:
                    error = other
            own = None if error is None else cause_of(error, state.rank)
            if error is not None and state.world_size > 1 and not self._platform.restarts_in_process:
                _log.error("%s cannot restart in process, so this rank is left to its launcher", self._platform.name)
                raise error
            causes = self._regroup(replace(state, fn_exception=error), own, has_spares)
            if not causes:
                return result
            del result
            begin_again()
            cause = first_cause(causes)
            if state.rank == 0:
                _log.warning("attempt %d failed: %s\n%s", state.iteration, cause, cause.detail)
            history = (*state.history, Restart(cause.time, False, time.monotonic() - began))
            self._whole = replace(self._whole, iteration=state.iteration + 1, fn_exception=error, history=history)

    def _assigned(self) -> FrozenState:
        state = _apply(self._options.rank_assignment, self._whole)
        if state.rank != self._whole.rank or not 0 <= state.active_world_size <= self._whole.world_size:
            raise InvalidValueError(f"in process, a rank assignment may only choose how many ranks are active: {state}")
        if not state.active_world_size:
            raise RestartAbort(f"the rank assignment leaves none of {state.world_size} ranks active")
        if state.active_world_size < state.world_size and not self._platform.restarts_in_process:
            raise PlatformError(f"{self._platform.name} cannot keep spares in process; use hyperpar run")
        return with_active_size(state, state.active_world_size)

    def _attempt(
        self, state: FrozenState, function: Callable[[], Any], has_spares: bool
    ) -> tuple[Any, Exception | None]:
        if has_spares:
            self._platform.stop()
        try:
            if state.mode is Mode.INACTIVE:
                self._initialized(state)
                return None, None
            active = narrowed(self._launch, state.active_world_size) if has_spares else self._launch
            with announced(active, self._launch):
                if has_spares:
                    self._start(active, self._ports[1], self._options.timeout)
                _states.append(self._initialized(state))
                try:
                    return function(), None
                finally:
                    _states.pop()
        except Exception as error:
            return None, error

    def _initialized(self, state: FrozenState) -> FrozenState:
        try:
            return _apply(self._options.initialize or RetryController(max_failures=3), state)
        except RestartAbort as abort:
            raise abort from state.fn_exception

    def _regroup(self, state: FrozenState, own: Cause | None, has_spares: bool) -> list[Cause]:
        """Leaving the job is what tells the others: their collectives then fail, and they come here too."""
        is_waiting = has_spares and own is None
        with (
            lifecycle.slow_work(),
            _exiting_after(None if is_waiting or state.world_size == 1 else self._options.restart_timeout),
        ):
            _release(state.fn_exception)
            if own is None:  # others may still be receiving this rank's last message
                self._platform.stop()
            else:
                self._platform.abandon()
                lifecycle.settle(crashed=True)
                _apply(self._options.health_check, _apply(self._options.finalize, state))
            self._start(self._launch, self._ports[0], _SPARES_PATIENCE if is_waiting else self._options.timeout)
            return self._compare(own)

    def _start(self, launch: Launch, port: int, timeout: float) -> None:
        if self._platform.membership() is None:
            self._platform.start(replace(launch, spare_port=port), timeout)

    def _compare(self, own: Cause | None) -> list[Cause]:
        """Also agrees on ports for the next starts, since the last ones may not be free at once."""
        ports = free_ports(2) if self._whole.rank == 0 else None
        gathered = self._platform.all_gather_object((ports, msgspec.to_builtins(own)))
        self._ports = gathered[0][0]
        return [msgspec.convert(cause, Cause) for _, cause in gathered if cause is not None]


def _apply(step: Step | None, state: FrozenState) -> FrozenState:
    return (step(state) if step else None) or state


def _release(error: BaseException | None) -> None:
    """A traceback keeps every frame's tensors, and its process groups, alive."""
    pending, seen = [error], set()
    while pending:
        if (link := pending.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            traceback.clear_frames(link.__traceback__)
            pending += [link.__cause__, link.__context__]
    gc.collect()


@contextmanager
def _exiting_after(seconds: float | None) -> Iterator[None]:
    """Works even while native code holds the GIL."""
    if seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
