"""The workers' parent. It imports the framework once, forks on request, and kills them all when its supervisor goes."""

import ctypes
import importlib
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec

from hyperpar.platform import Platform, get_platform
from hyperpar.platform.registry import backends, imported_platforms
from hyperpar.restart.supervisor import late_settings, worker

_SET_PARENT_DEATH_SIGNAL = 1
_ALWAYS_PRELOADED = ("hyperpar.checkpoint.run.checkpointer", "hyperpar.checkpoint.api", "hyperpar.restart")


class Request(msgspec.Struct):
    kind: str
    command: tuple[str, ...]
    environment: dict[str, str]
    stdout: str
    stderr: str
    is_service: bool = False


def main(descriptor: str, mode: str, root: str, platform: str, *modules: str) -> None:
    sys.path[0] = root
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    try:
        obstacle = _preload(platform, modules) if mode == "fork" else "forking is off"
    except Exception as error:
        _send(channel, "broken", f"{type(error).__name__}: {error}")
        return
    platforms = [] if obstacle else imported_platforms()
    _send(channel, "ready", obstacle)
    if (request := _serve(channel)) is not None:
        _become_worker(request, platforms, cold=obstacle is not None)


def _preload(platform: str, modules: tuple[str, ...]) -> str | None:
    """Returns why forking is not safe afterwards, if it is not."""
    for name in _ALWAYS_PRELOADED:
        importlib.import_module(name)
    if platform:
        get_platform(platform)
        for name in backends()[platform].preload:
            importlib.import_module(name)
    threads = len(os.listdir("/proc/self/task"))
    for name in modules:
        importlib.import_module(name)
    if threading.active_count() > 1 or len(os.listdir("/proc/self/task")) > threads:
        return "importing has started threads"
    return next((f"importing has started {own.name}" for own in imported_platforms() if not own.may_fork()), None)


def _serve(channel: socket.socket) -> Request | None:
    """Returns a request in a new child. In this process it does not return."""
    wakeup, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a scheduler may signal every process of the job
        signal.signal(number, lambda *_: None)
    children, parent = set[int](), os.getpid()
    with suppress(ConnectionError):
        while True:
            ready = select.select([channel, wakeup], [], [])[0]
            if wakeup in ready:
                wakeup.recv(4096)
                _reap(channel, children)
            if channel not in ready:
                continue
            if not (message := channel.recv(1 << 20)):
                break
            if (child := os.fork()) == 0:
                _detach(parent, (channel, wakeup, alarm))
                return msgspec.msgpack.decode(message, type=Request)
            with suppress(OSError):
                os.setpgid(child, child)
            children.add(child)
            _send(channel, "started", child)
    for child in children:
        kill_group(child)
    os._exit(0)


def _reap(channel: socket.socket, children: set[int]) -> None:
    for child in list(children):
        found = os.waitid(os.P_PID, child, os.WEXITED | os.WSTOPPED | os.WCONTINUED | os.WNOHANG | os.WNOWAIT)
        if found is None:
            continue
        if found.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED):
            kill_group(child)  # what it started, while its number cannot yet be reused
        pid, status = os.waitpid(child, os.WUNTRACED | os.WCONTINUED | os.WNOHANG)
        if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            _send(channel, "stopped" if os.WIFSTOPPED(status) else "continued", child)
        elif pid:
            children.remove(child)
            _send(channel, "exited", child, os.waitstatus_to_exitcode(status))


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _detach(parent: int, sockets: tuple[socket.socket, ...]) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for own in sockets:
        own.close()


def _become_worker(request: Request, platforms: list[Platform], cold: bool) -> None:
    for number, path in ((1, request.stdout), (2, request.stderr)):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.update(request.environment)
    if request.kind == "program":
        os.execvp(request.command[0], request.command)
    command = [sys.executable, "-u", "-m", worker.__name__, request.kind, *request.command]
    if cold:
        os.execv(sys.executable, command)
    if (random := sys.modules.get("numpy.random")) is not None:
        random.seed()
    for platform in platforms:
        platform.after_fork()
    environment, directory = dict(os.environ), os.getcwd()

    def start_again(changed: list[str]) -> None:
        message = f"the script sets {', '.join(changed)} before importing its framework, so it starts over, cold"
        print(f"hyperpar: {message}; export that instead", file=sys.stderr)
        os.chdir(directory)
        os.execve(sys.executable, command, environment)

    if not request.is_service:
        late_settings.watch([backends()[own.name] for own in platforms if own.name != "numpy"], start_again)
    del sys.path[0]
    worker.main(request.kind, *request.command)


def _send(channel: socket.socket, *message: Any) -> None:
    channel.send(msgspec.msgpack.encode(message))


if __name__ == "__main__":
    main(*sys.argv[1:])
