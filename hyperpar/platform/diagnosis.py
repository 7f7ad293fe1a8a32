"""What this machine offers. Each framework is asked in a process of its own, since importing one can crash or hang."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version

from hyperpar.errors import HyperparError
from hyperpar.hooks.plugins import installed_plugins
from hyperpar.launchers import detect_launch
from hyperpar.platform.backend import Backend
from hyperpar.platform.registry import backends, get_platform, is_installed

_PROBE_SECONDS = 120
_MARKER = "hyperpar-probe:"  # frameworks print to standard output too


@dataclass(frozen=True)
class BackendStatus:
    installed: bool
    version: str | None = None
    devices: list[str] = field(default_factory=list)
    problem: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    hyperpar: str
    python: str
    launcher: str
    backends: dict[str, BackendStatus]
    broken_plugins: dict[str, str]


def diagnose() -> Diagnosis:
    with ThreadPoolExecutor() as pool:
        statuses = dict(zip(backends(), pool.map(_status, backends().values()), strict=True))
    return Diagnosis(version("hyperpar"), sys.version.split()[0], _launcher(), statuses, installed_plugins().broken)


def _launcher() -> str:
    try:
        launch = detect_launch()
    except HyperparError as error:
        return f"unusable: {error}"
    return f"{launch.launcher} (rank {launch.rank} of {launch.world_size})"


def _status(backend: Backend) -> BackendStatus:
    if not is_installed(backend):
        return BackendStatus(False, problem=f"not installed; the extra is hyperpar[{backend.name}]")
    # Dropping the working directory from the path keeps a file there from being imported in a framework's place.
    program = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as m; m.probe(sys.argv[1])"
    command = [sys.executable, "-c", program, backend.name]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return BackendStatus(True, problem=f"no answer in {_PROBE_SECONDS} s")
    for line in result.stdout.splitlines():
        if line.startswith(_MARKER):
            return BackendStatus(True, **json.loads(line.removeprefix(_MARKER)))
    last_words = result.stderr.strip().rpartition("\n")[2]
    return BackendStatus(True, problem=f"failed with exit status {result.returncode}: {last_words}")


def probe(name: str) -> None:
    devices = get_platform(name).devices()
    found = str(getattr(sys.modules.get(backends()[name].modules[0]), "__version__", "unknown"))
    print(f"\n{_MARKER}{json.dumps({'version': found, 'devices': devices})}", flush=True)
