"""A rank's side: has its helpers raise their shields while it listens for notices, and lower them afterwards.

A scheduler may signal every process of the job, and a loader whose worker has died fails before the loop can save.
Neither `multiprocessing` nor the loaders have a hook for this, so these functions are wrapped, once a platform or a
Checkpointer is in use:

- `Process.start`, so that a new helper is shielded from its first moment;
- the function with which `multiprocessing` runs a new interpreter, for the same reason, and for its two servers;
- `os.kill` and `os.killpg`, since a handler cannot tell its parent's SIGTERM, which must end it, from a notice.
"""

import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hyperpar.notices import handlers, shield
from hyperpar.notices.shield import LOWER, RAISE
from hyperpar.notices.signals import NOTICES, blocked, catches, catches_or_blocks, is_running
from hyperpar.platform import lifecycle
from hyperpar.platform.registry import backends

_RAISE_SECONDS = 0.2
_LOWER_SECONDS = 1.0
_LOWER_REQUESTS = 4
_START_UP_SECONDS = 60.0
_POLL_SECONDS = 0.002
# These serve until their clients have gone, so they need no signal to end them.
_SERVER_MODULES = ("multiprocessing.forkserver", "multiprocessing.resource_tracker")

_log = logging.getLogger("hyperpar")
_kill = os.kill


@dataclass
class _Helpers:
    pids: set[int] = field(default_factory=set)
    """The helpers whose shields may be up. A forked helper inherits this, since it may end its siblings."""
    unconfirmed: set[int] = field(default_factory=set)
    """Those that were running already, and have yet to raise their shields."""
    lowering: set[int] = field(default_factory=set)
    """Those that were asked to lower their shields, and have not been seen to do so."""
    asked_at: float = 0.0


class _Thread(threading.local):
    is_starting_helper = False
    mask_before_fork: Iterable[int] = ()


_helpers = _Helpers()
_thread = _Thread()


def raise_shields() -> None:
    """Shields the helpers that are running. Later ones are shielded for as long as this process has taken a notice."""
    if not shield.IS_AVAILABLE:
        return
    import multiprocessing

    watch_starts()
    _watch_kills()
    _lower_shields_at_exit(os.getpid())
    running = {child.pid for child in multiprocessing.active_children() if child.pid is not None}
    _helpers.pids = running
    _helpers.unconfirmed = set(running)
    _helpers.asked_at = time.monotonic()
    standing_by = {pid for pid in running if catches_or_blocks(pid, RAISE)}

    def have_answered() -> bool:
        remind()
        return standing_by.isdisjoint(_helpers.unconfirmed)

    _wait_until(have_answered, _RAISE_SECONDS)
    _warn_of_exposed_fork_server()


def remind() -> None:
    """Asks again those helpers that were starting or busy. It costs nothing once all have answered."""
    # A shield that is about to come down, because an earlier Checkpointer was closed, does not count as up.
    _helpers.lowering = {pid for pid in _helpers.lowering if catches(pid, LOWER)}
    waiting = {pid for pid in _helpers.unconfirmed if is_running(pid) and not catches(pid, LOWER)}
    waiting |= _helpers.unconfirmed & _helpers.lowering
    if waiting and time.monotonic() - _helpers.asked_at > _START_UP_SECONDS:
        _warn_of_exposed(f"the helper processes {sorted(waiting)}")
        waiting = set()
    _helpers.unconfirmed = waiting
    for pid in waiting:
        _send(pid, RAISE)


def lower_shields() -> None:
    """Lets signals end the helpers again. It waits, briefly, only for those that are not daemons."""
    _helpers.unconfirmed = set()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return
    children = multiprocessing.active_children()
    shielded = [child for child in children if child.pid in _helpers.pids and catches_or_blocks(child.pid, LOWER)]
    for child in shielded:
        _helpers.lowering.add(child.pid)
        _send(child.pid, LOWER)
    # A daemon is asked again when it is terminated. Any other child is only joined, which would last for ever.
    _wait_until_lowered([child.pid for child in shielded if not child.daemon])


def prepare() -> None:
    """Makes it possible to shield, later, helpers that start before the rank listens. No notice is affected yet."""
    if not shield.IS_AVAILABLE:
        return
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
    lifecycle.platform_listeners.append(lambda name: watch_starts())
    process: Any = sys.modules.get("multiprocessing.process")
    is_spawned_and_starting = process is not None and getattr(process.current_process(), "_inheriting", False)
    if is_spawned_and_starting:
        process.BaseProcess._bootstrap = _standing_by(process.BaseProcess._bootstrap)


# Starting a helper.


@functools.cache
def watch_starts() -> None:
    """Wraps the ways in which `multiprocessing` starts a process."""
    from multiprocessing import process, util

    process.BaseProcess.start = _shielding(process.BaseProcess.start)  # type: ignore[method-assign]
    util.spawnv_passfds = _blocking_notices(util.spawnv_passfds)


def _shielding(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        import multiprocessing

        is_shielded = handlers.has_taken_any()
        method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
        # A child of the fork server inherits its blocked signals, and has to unblock them even if it needs no shield.
        if method == "forkserver" or (is_shielded and method != "fork"):
            process._hyperpar_arrival = _Arrival(is_shielded)
        _thread.is_starting_helper = is_shielded
        try:
            start(process)
        finally:
            _thread.is_starting_helper = False
            vars(process).pop("_hyperpar_arrival", None)
        if is_shielded:
            _helpers.pids = {process.pid, *filter(is_running, list(_helpers.pids))}

    return start_shielded


def _blocking_notices(spawn: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(spawn)
    def spawn_blocked(path: Any, arguments: Any, descriptors: Any) -> int:
        is_server = any(f"from {name} import main" in str(arguments) for name in _SERVER_MODULES)
        with blocked([*NOTICES, LOWER] if is_server or _thread.is_starting_helper else []):
            return spawn(path, arguments, descriptors)

    return spawn_blocked


@dataclass(frozen=True)
class _Arrival:
    """Travels with a pickled `Process`, and runs `_arrive` in the new process as it is unpickled there."""

    is_shielded: bool

    def __reduce__(self) -> tuple[Callable[[bool], None], tuple[bool]]:
        return _arrive, (self.is_shielded,)


def _arrive(is_shielded: bool) -> None:
    _stand_by()
    if is_shielded:
        _raise_own_shield()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*NOTICES, LOWER])


def _standing_by(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """A spawned helper can raise its shield only once it has imported its framework, whose setters need guarding."""

    @functools.wraps(bootstrap)
    def bootstrap_standing_by(*arguments: Any, **keywords: Any) -> int:
        _stand_by()
        return bootstrap(*arguments, **keywords)

    return bootstrap_standing_by


def _stand_by() -> None:
    """Lets the parent raise this process's shield later. Until it does, every notice has its usual effect."""
    handlers.prepare_frameworks()
    if signal.getsignal(RAISE) == signal.SIG_DFL:
        signal.signal(RAISE, lambda number, frame: _raise_own_shield())


def _raise_own_shield() -> None:
    watch_starts()
    _watch_kills()
    _helpers.pids.add(os.getpid())
    shield.raise_now()


def _may_be_forking_helper() -> bool:
    return "multiprocessing.popen_fork" in sys.modules


def _before_fork() -> None:
    if _may_be_forking_helper():
        # Each child needs these, and would otherwise look for them by itself.
        backends()
    # Python drops a signal that reaches a new child before its hooks have run, so the signals wait until then.
    waiting = [RAISE, LOWER, *NOTICES] if handlers.has_taken_any() else [RAISE]
    _thread.mask_before_fork = signal.pthread_sigmask(signal.SIG_BLOCK, waiting)


def _after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _thread.mask_before_fork)


def _after_fork_in_child() -> None:
    is_helper = _thread.is_starting_helper
    _thread.is_starting_helper = False
    _helpers.unconfirmed = set()
    try:
        shield.lower()
        handlers.give_back()
        if _may_be_forking_helper():
            _stand_by()
        if is_helper:
            _raise_own_shield()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, _thread.mask_before_fork)


# Ending a helper.


@functools.cache
def _watch_kills() -> None:
    os.kill = _lowering_first(os.kill)
    os.killpg = _lowering_first(os.killpg)


@functools.cache
def _lower_shields_at_exit(pid: int) -> None:
    """This is for a program that closes no Checkpointer. It acts once in each process, hence the argument."""
    from multiprocessing import util

    # With a priority, it runs before `multiprocessing` waits for the children.
    util.Finalize(None, lower_shields, exitpriority=100)


def _lowering_first(kill: Callable[[int, int], None]) -> Callable[[int, int], None]:
    @functools.wraps(kill)
    def kill_unshielded(pid: int, number: int, /) -> None:
        if number != signal.SIGTERM or pid not in _helpers.pids:
            kill(pid, number)
            return
        _helpers.unconfirmed.discard(pid)
        if not catches_or_blocks(pid, LOWER):
            kill(pid, number)
            return
        _send(pid, LOWER)
        # A helper that is stuck in native code runs no handler. It was told to end, so it is killed.
        is_lowered = _wait_until_lowered([pid])
        # Lowering its shield may have ended the helper already.
        with suppress(ProcessLookupError):
            kill(pid, number if is_lowered else signal.SIGKILL)

    # `pickle` looks a function up by its module and name.
    kill_unshielded.__module__ = "os"
    return kill_unshielded


def _wait_until_lowered(pids: Collection[int]) -> bool:
    """Returns whether these helpers, which have been asked to, lower their shields in time.

    It repeats the request, since Python does not handle a signal that comes just as it enters a blocking call.
    """

    def still_shielded() -> list[int]:
        return [pid for pid in pids if catches(pid, LOWER)]

    for _ in range(_LOWER_REQUESTS):
        if _wait_until(lambda: not still_shielded(), _LOWER_SECONDS / _LOWER_REQUESTS):
            return True
        for pid in still_shielded():
            _send(pid, LOWER)
    return False


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        _kill(pid, number)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _warn_of_exposed_fork_server() -> None:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    pid = getattr(server, "_forkserver_pid", None)
    if pid is not None and is_running(pid) and not catches_or_blocks(pid, signal.SIGTERM):
        _warn_of_exposed("multiprocessing's fork server")


def _warn_of_exposed(processes: str) -> None:
    _log.warning(
        "a notice of pre-emption that is sent to every process would end %s, and the loop might fail before it "
        "saves; make the Checkpointer before any worker process is started",
        processes,
    )
