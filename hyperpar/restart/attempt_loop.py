"""The loop behind `Wrapper`: makes attempts in the same processes until one succeeds on every rank.

There is no side channel. A rank that fails leaves the job, which makes the other ranks' collectives fail, so that they
leave it too. All of them then join a new job, and tell one another what they saw.
"""

import faulthandler
import gc
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hyperpar.errors import InvalidValueError, PlatformError, TakenOverError
from hyperpar.launchers import Launch, detect_launch
from hyperpar.platform import Platform, get_platform, init, lifecycle
from hyperpar.platform.addresses import free_ports
from hyperpar.platform.narrowing import announced, narrowed
from hyperpar.restart import heartbeat
from hyperpar.restart.assignment import with_active_size
from hyperpar.restart.causes import Cause, cause_of, first_cause
from hyperpar.restart.current_attempt import running_with
from hyperpar.restart.policy import RestartAbort
from hyperpar.restart.state import FrozenState, Mode, Restart

Callback = Callable[[FrozenState], FrozenState | None]

# A spare waits for as long as the active ranks train. Twenty days, in milliseconds, still fit a 32-bit integer.
_SPARE_TIMEOUT_SECONDS = 20 * 86400.0
_STDERR_DESCRIPTOR = 2
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Callbacks:
    """The user's callbacks, as `Wrapper` describes them."""

    initialize: Callback
    finalize: Callback | None
    health_check: Callback | None
    rank_assignment: Callback | None


class AttemptLoop:
    """One call of a wrapped function, on one rank. Making it joins the job.

    Args:
        callbacks: What to run around each attempt.
        platform: The platform to start, its name, or None to choose one.
        timeout: Seconds to wait in a collective.
        restart_timeout: Seconds to wait for the other ranks after a fault, before this process exits.
    """

    def __init__(
        self, callbacks: Callbacks, platform: str | Platform | None, timeout: float, restart_timeout: float
    ) -> None:
        self._callbacks = callbacks
        self._timeout = timeout
        self._restart_timeout = restart_timeout
        self._launch = detect_launch()
        self._platform = _join_first_job(platform, self._launch, timeout)
        # This rank's place among all the ranks, before any of them is made a spare.
        self._unassigned = FrozenState(self._platform.get_rank(), self._platform.get_world_size())
        # Where all the ranks meet after an attempt, and where the active ones meet without the spares.
        self._port_for_all = 0
        self._port_for_active = 0

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function` until no rank fails, and returns its last result. Collective."""
        self._exchange_ports_and_causes(None)
        while True:
            state = self._assign_ranks()
            started_at = time.monotonic()
            _apply(self._callbacks.health_check, state)
            result, error = self._attempt(function, state)

            all_ranks_are_connected = error is None and not _has_spares(state) and self._is_in_a_job()
            if all_ranks_are_connected:
                error = self._wait_for_other_ranks()
                if error is None:
                    return result

            causes = self._regroup(state, error)
            if not causes:
                return result
            # Another rank has failed, and this rank's result must not hold memory during the next attempt.
            del result
            self._record_failure(state, first_cause(causes), error, time.monotonic() - started_at)

    def _assign_ranks(self) -> FrozenState:
        state = _apply(self._callbacks.rank_assignment, self._unassigned)
        keeps_rank = state.rank == self._unassigned.rank
        fits_world = 0 <= state.active_world_size <= self._unassigned.world_size
        if not keeps_rank or not fits_world:
            raise InvalidValueError(f"in process, a rank assignment may only choose how many ranks are active: {state}")
        if state.active_world_size == 0:
            raise RestartAbort(f"the rank assignment leaves none of {state.world_size} ranks active")
        if _has_spares(state) and not self._platform.restarts_in_process:
            raise PlatformError(f"{self._platform.name} cannot keep spares in process; use hyperpar run")
        return with_active_size(state, state.active_world_size)

    def _attempt(self, function: Callable[[], Any], state: FrozenState) -> tuple[Any, Exception | None]:
        """Returns the function's result and None, or None and its error."""
        if _has_spares(state):
            # The active ranks train in a job of their own.
            self._platform.stop()
        try:
            return self._train(function, state), None
        except TakenOverError:
            raise  # another attempt would take the run back, and the two jobs would take turns for ever
        except Exception as error:
            return None, error

    def _train(self, function: Callable[[], Any], state: FrozenState) -> Any:
        if state.mode is Mode.INACTIVE:
            # A spare runs the policy too, so that it gives up when the active ranks do.
            self._initialize(state)
            return None
        launch = self._launch
        if _has_spares(state):
            launch = narrowed(launch, state.active_world_size)
        with announced(launch, self._launch):
            if _has_spares(state):
                self._join(launch, self._port_for_active, self._timeout)
            with running_with(self._initialize(state)):
                return function()

    def _initialize(self, state: FrozenState) -> FrozenState:
        try:
            return _apply(self._callbacks.initialize, state)
        except RestartAbort as abort:
            raise abort from state.fn_exception

    def _wait_for_other_ranks(self) -> Exception | None:
        """Returns None if every rank has finished, or else the error that shows that one has failed."""
        try:
            self._platform.barrier()
        except Exception as error:
            return error
        return None

    def _regroup(self, state: FrozenState, error: Exception | None) -> list[Cause]:
        """Leaves the attempt's job, meets all the ranks in a new one, and returns the failures that they saw."""
        own_cause = None
        if error is not None:
            own_cause = cause_of(error, state.rank)
            if state.world_size > 1 and not self._platform.restarts_in_process:
                _log.error("%s cannot restart in process, so this rank is left to its launcher", self._platform.name)
                raise error

        # With spares, a rank that has seen no fault cannot know whether the others are still training.
        may_wait_long = _has_spares(state) and error is None
        join_timeout = _SPARE_TIMEOUT_SECONDS if may_wait_long else self._timeout
        exit_after = None if may_wait_long or state.world_size == 1 else self._restart_timeout

        with lifecycle.slow_work(), _exiting_after(exit_after):
            _release_memory(error)
            if error is None:
                # Leave in good order, since other ranks may still be receiving this rank's last message.
                self._platform.stop()
            else:
                self._abandon(replace(state, fn_exception=error))
            self._join(self._launch, self._port_for_all, join_timeout)
            return self._exchange_ports_and_causes(own_cause)

    def _abandon(self, failed: FrozenState) -> None:
        self._platform.abandon()
        lifecycle.settle(crashed=True)
        finalized = _apply(self._callbacks.finalize, failed)
        _apply(self._callbacks.health_check, finalized)

    def _is_in_a_job(self) -> bool:
        return self._platform.membership() is not None

    def _join(self, launch: Launch, port: int, timeout: float) -> None:
        if not self._is_in_a_job():
            self._platform.start(replace(launch, spare_port=port), timeout)

    def _exchange_ports_and_causes(self, own_cause: Cause | None) -> list[Cause]:
        """Returns every rank's cause. Rank 0 also names new ports, since the last ones may not be free at once."""
        own_ports = free_ports(2) if self._unassigned.rank == 0 else None
        messages = self._platform.all_gather_object({"ports": own_ports, "cause": msgspec.to_builtins(own_cause)})
        self._port_for_all, self._port_for_active = messages[0]["ports"]
        causes = [message["cause"] for message in messages if message["cause"] is not None]
        return msgspec.convert(causes, list[Cause])

    def _record_failure(self, state: FrozenState, cause: Cause, error: Exception | None, seconds: float) -> None:
        heartbeat.note_new_attempt()
        if state.rank == 0:
            _log.warning("attempt %d failed: %s\n%s", state.iteration, cause, cause.detail)
        restart = Restart(cause.time, is_preemption=False, attempt_seconds=seconds)
        self._unassigned = replace(
            self._unassigned,
            iteration=state.iteration + 1,
            fn_exception=error,
            history=(*state.history, restart),
        )


def _join_first_job(platform: str | Platform | None, launch: Launch, timeout: float) -> Platform:
    try:
        return init(get_platform(platform), timeout=timeout)
    except PlatformError:
        if launch.world_size > 1 or platform is not None:
            raise
        # A lone process has no communication to rebuild, so it need not choose among the installed frameworks.
        return get_platform("numpy")


def _has_spares(state: FrozenState) -> bool:
    return state.active_world_size < state.world_size


def _apply(callback: Callback | None, state: FrozenState) -> FrozenState:
    """Returns what the callback makes of `state`, or `state` itself if there is no callback or it returns nothing."""
    if not callback:
        return state
    return callback(state) or state


def _release_memory(error: BaseException | None) -> None:
    """Frees the tensors and process groups that the frames of the error's traceback, and of its causes, keep alive."""
    pending = [error]
    seen: set[int] = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        traceback.clear_frames(current.__traceback__)
        pending.append(current.__cause__)
        pending.append(current.__context__)
    gc.collect()


@contextmanager
def _exiting_after(seconds: float | None) -> Iterator[None]:
    """Ends the process if the block takes longer than `seconds`, even while native code holds the GIL."""
    if seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or _STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
