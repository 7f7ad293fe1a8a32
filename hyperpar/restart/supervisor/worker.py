"""The start and the end of a worker: runs the script as Python would, and records how it ended."""

import faulthandler
import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

import msgspec

from hyperpar.platform import lifecycle
from hyperpar.restart.causes import cause_of
from hyperpar.restart.heartbeat import own_heartbeat
from hyperpar.restart.supervisor.detection import import_root
from hyperpar.restart.supervisor.fence import install_fence

STACKS_SIGNAL = signal.SIGRTMIN + 7  # Slurm scripts use SIGUSR1 and SIGUSR2
RECORDS_VARIABLE = "HYPERPAR_RECORDS"
"""The start of the paths of this worker's `.stacks` and `.cause` files."""


def main(kind: str, target: str, *arguments: str) -> None:
    records, heartbeat, process = os.environ[RECORDS_VARIABLE], own_heartbeat(), os.getpid()
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL, os.open(f"{records}.stacks", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    install_fence()
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(import_root(kind, target)))
    try:
        _run(kind, target)
        lifecycle.settle(crashed=False)
        if lifecycle.run.is_cut_short:
            raise SystemExit(128 + signal.SIGTERM)
    except BaseException as error:
        if os.getpid() != process or isinstance(error, KeyboardInterrupt):
            raise
        _fail(error, records)
    if heartbeat is not None and os.getpid() == process:
        heartbeat.time, heartbeat.finished = time.monotonic(), 1


def _run(kind: str, target: str) -> None:
    try:
        if kind == "script":
            names = runpy.run_path(os.path.abspath(target), run_name="__main__")
        else:
            names = runpy.run_module(target, run_name="__main__", alter_sys=True)
        sys.modules["__main__"] = script = ModuleType("__main__")  # for threads and exit handlers that pickle
        vars(script).update(names)
    except SystemExit as request:
        if request.code not in (0, None):
            raise


def _fail(error: BaseException, records: str) -> NoReturn:
    """Exits at once, since a framework's teardown would wait for ranks that are stuck."""
    status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    if not isinstance(error, SystemExit) or not isinstance(error.code, int):
        while error.__traceback__ and _is_ours(error.__traceback__.tb_frame.f_code.co_filename):
            error.__traceback__ = error.__traceback__.tb_next
        with suppress(OSError), open(f"{records}.cause", "wb") as file:
            file.write(msgspec.json.encode(cause_of(error, None)))
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status % 256 or 1)


def _is_ours(file: str) -> bool:
    return file == __file__ or "runpy" in file


if __name__ == "__main__":
    del sys.path[0]
    main(*sys.argv[1:])
