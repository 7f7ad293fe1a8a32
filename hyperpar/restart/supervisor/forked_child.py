"""Turns a new child of the fork server into the process that the supervisor asked for."""

import os
import sys

from hyperpar.platform import Platform
from hyperpar.platform.registry import backends
from hyperpar.restart.supervisor import late_settings, worker_main
from hyperpar.restart.supervisor.console import STDERR, STDOUT, redirect
from hyperpar.restart.supervisor.fork_messages import Request


def run_request(request: Request, preloaded: list[Platform], start_cold: bool) -> None:
    """Runs the request's command in this process.

    Args:
        request: What to run, and with which environment and outputs.
        preloaded: The platforms that the fork server has imported.
        start_cold: Whether to start a new interpreter, because this one is not safe to use after a fork.
    """
    redirect(STDOUT, request.stdout)
    redirect(STDERR, request.stderr)
    os.environ.update(request.environment)
    if request.kind == "program":
        os.execvp(request.command[0], request.command)
    if start_cold:
        os.execv(sys.executable, _cold_command(request))

    _forget_parent(preloaded)
    if not request.is_service:
        _start_over_on_late_settings(request, preloaded)
    # The fork server put the script's directory first on the path, and the worker's main function does so again.
    del sys.path[0]
    worker_main.main(request.kind, *request.command)


def _cold_command(request: Request) -> list[str]:
    return [sys.executable, "-u", "-m", worker_main.__name__, request.kind, *request.command]


def _forget_parent(preloaded: list[Platform]) -> None:
    """Renews what must not be shared with the parent, so that, for one, workers draw different random numbers."""
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        numpy_random.seed()
    for platform in preloaded:
        platform.after_fork()


def _start_over_on_late_settings(request: Request, preloaded: list[Platform]) -> None:
    environment = dict(os.environ)
    directory = os.getcwd()

    def start_over(changed: list[str]) -> None:
        message = f"the script sets {', '.join(changed)} before importing its framework, so it starts over, cold"
        print(f"hyperpar: {message}; export that instead", file=sys.stderr)
        os.chdir(directory)
        os.execve(sys.executable, _cold_command(request), environment)

    framework_backends = [backends()[platform.name] for platform in preloaded if platform.name != "numpy"]
    late_settings.watch(framework_backends, start_over)
