"""Takes signals over in this process, and gives them back exactly as they were.

Python does not know of a handler that native code has installed, so this module asks the C library too. Only the
main thread may take a signal or give it back.
"""

import ctypes
import functools
import logging
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from hyperpar.notices.signals import NOTICES, blocked
from hyperpar.platform.registry import backends, is_imported

Handler = Callable[[int, FrameType | None], Any]

# This is room for a `struct sigaction` on any system. Its first field is the handler's address.
_Action = ctypes.c_size_t * 32


class _Taken(NamedTuple):
    """A signal that hyperpar handles, and what had it before."""

    handler: Handler
    address: int
    earlier_handler: Any
    earlier_action: "ctypes.Array[ctypes.c_size_t]"


_taken: dict[int, _Taken] = {}
_prepared_backends: set[str] = set()
_log = logging.getLogger("hyperpar")


def is_main_thread() -> bool:
    """Whether this thread may take signals."""
    return threading.current_thread() is threading.main_thread()


def has_taken_any() -> bool:
    """Whether anything is left for `give_back` to do."""
    return bool(_taken)


def is_ours(number: int) -> bool:
    """Whether hyperpar has taken a signal, and the program has not installed a handler since."""
    taken = _taken.get(number)
    if taken is None or signal.getsignal(number) is not taken.handler:
        return False
    return number == signal.SIGTERM or _action_of(number)[0] == taken.address


def is_free(number: int) -> bool:
    """Whether a signal is neither handled nor ignored. A native handler of SIGTERM is taken to be a framework's."""
    if signal.getsignal(number) not in (signal.SIG_DFL, None):
        return False
    return number == signal.SIGTERM or _action_of(number)[0] == signal.SIG_DFL


def earlier_handler(number: int) -> Any:
    """What `signal.getsignal` gave before the signal was taken."""
    return _taken[number].earlier_handler if number in _taken else signal.SIG_DFL


def has_displaced_native_code(number: int) -> bool:
    """Whether the handler that had a signal before hyperpar is one that Python does not know of."""
    if number not in _taken or callable(_taken[number].earlier_handler):
        return False
    return _taken[number].earlier_action[0] not in (signal.SIG_DFL, signal.SIG_IGN)


def take(number: int, handler: Handler) -> None:
    """Installs a handler, and remembers what had the signal."""
    action = _action_of(number)
    earlier = signal.signal(number, handler)
    _taken[number] = _Taken(handler, _action_of(number)[0], earlier or signal.SIG_DFL, action)


def take_back_from_native_code(number: int) -> bool:
    """Takes a signal again if a framework has installed its handler over ours, and returns whether it had."""
    action = _action_of(number)
    if not is_ours(number) or action[0] == _taken[number].address:
        return False
    signal.signal(number, _taken[number].handler)
    _taken[number] = _taken[number]._replace(earlier_handler=signal.SIG_DFL, earlier_action=action)
    return True


def pass_to_native_code(number: int) -> None:
    """Runs the native handler that had a signal before hyperpar, once."""
    own = _action_of(number)
    _set_action(number, _taken[number].earlier_action)
    signal.raise_signal(number)
    _set_action(number, own)


def give_back() -> None:
    """Puts back what had each signal before. A handler that the program has installed since then stays."""
    for number, taken in list(_taken.items()):
        if is_ours(number):
            signal.signal(number, taken.earlier_handler)
            _set_action(number, taken.earlier_action)
        _taken.pop(number, None)


def prepare_frameworks() -> None:
    """Has the backend of each imported framework prepare its data loader, once."""
    for backend in filter(is_imported, backends().values()):
        if backend.prepare_for_notices is None or backend.name in _prepared_backends:
            continue
        _prepared_backends.add(backend.name)
        try:
            backend.prepare_for_notices(_guarded)
        except Exception as error:
            _log.warning("%s's data loader may not survive a notice of pre-emption: %r", backend.name, error)


def _guarded(setter: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a framework's function from taking SIGTERM away while hyperpar has it."""

    @functools.wraps(setter)
    def guard(*arguments: Any, **keywords: Any) -> Any:
        if not is_ours(signal.SIGTERM):
            return setter(*arguments, **keywords)
        if not is_main_thread():
            # A loader's worker is a thread of the rank here, and its handler would end the whole rank unsaved.
            return None
        with blocked(NOTICES):
            result = setter(*arguments, **keywords)
            take_back_from_native_code(signal.SIGTERM)
        return result

    return guard


def _action_of(number: int) -> "ctypes.Array[ctypes.c_size_t]":
    action = _Action()
    _c_library().sigaction(int(number), None, action)
    return action


def _set_action(number: int, action: "ctypes.Array[ctypes.c_size_t]") -> None:
    _c_library().sigaction(int(number), action, None)


@functools.cache
def _c_library() -> ctypes.PyDLL:
    # Unlike `CDLL`, this keeps the interpreter's lock during a call, so that no other thread runs in between.
    return ctypes.PyDLL(None)
