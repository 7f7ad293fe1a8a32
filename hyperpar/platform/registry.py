"""Chooses a platform, and starts one."""

import os
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from hyperpar.errors import PlatformError
from hyperpar.hooks.calling import Declaration
from hyperpar.hooks.plugins import cache_until_reset, declarations, installed_plugins
from hyperpar.launchers import detect_launch
from hyperpar.platform import lifecycle
from hyperpar.platform.backend import Backend
from hyperpar.platform.codec import MAX_DEPTH
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.numpy_platform import LonePlatform, NumpyPlatform
from hyperpar.platform.protocol import Platform
from hyperpar.platform.sharded import Sharded

ENVIRONMENT_VARIABLE = "HYPERPAR_PLATFORM"
_FALLBACK = Backend(NumpyPlatform.name, ("numpy",), NumpyPlatform)
_created: dict[str, Platform] = {}
_started: Platform | None = None


def get_platform(target: Any = None) -> Platform:
    """The platform named `target`, or the one that owns that model, tensor or state. Starts nothing.

    Otherwise, in order: `HYPERPAR_PLATFORM`; the one that `init` started; the only framework imported; the only one
    installed; NumPy if there is none.
    """
    if isinstance(target, Platform):
        return target
    if isinstance(target, str):
        return _by_name(target)
    owners = set(_owners(target, 0)) if target is not None else set()
    if frameworks_only := owners - {_FALLBACK.name}:
        return _only(sorted(frameworks_only), "own parts of the object")
    if owners:
        return _by_name(_FALLBACK.name)
    if name := os.environ.get(ENVIRONMENT_VARIABLE):
        return _by_name(name, f" (from {ENVIRONMENT_VARIABLE})")
    if _started is not None:
        return _started
    if imported := [backend.name for backend in _frameworks() if is_imported(backend)]:
        return _only(imported, "are imported")
    installed = [backend.name for backend in _frameworks() if is_installed(backend)]
    return _only(installed or [_FALLBACK.name], "are installed")


def init(platform: str | Platform | None = None, *, timeout: float = 1800.0) -> Platform:
    """Joins the launcher's job, or adopts one that is already running. Alone, it makes a world of one.

    `timeout` is how many seconds to wait for the other ranks, now and in later collectives.
    """
    global _started
    chosen = get_platform(platform)
    if chosen.membership() is None:
        launch = detect_launch()
        if launch.is_scheduler and not chosen.runs_scheduler:
            raise SystemExit(0)
        chosen.start(launch, timeout)
    _started = chosen
    return chosen


def job_platform() -> Platform:
    """The platform that connects this job's processes, whichever frameworks own the tensors."""
    if _started is not None and _spans_processes(_started):
        return _started
    running = [platform.name for platform in imported_platforms() if _spans_processes(platform)]
    if not running:
        return _started or _by_name(_FALLBACK.name)
    named = os.environ.get(ENVIRONMENT_VARIABLE, "")
    return _only([named] if named in running else running, "are running a distributed job")


def imported_platforms() -> list[Platform]:
    """The platforms whose objects can exist in this process, NumPy's first."""
    platforms = []
    for backend in backends().values():
        if is_imported(backend) and backend.name not in installed_plugins().broken:
            try:
                platforms.append(_by_name(backend.name))
            except PlatformError as error:
                installed_plugins().report_broken(backend.name, str(error))
    if _started is not None and _started not in platforms:
        platforms.append(_started)
    return platforms


def lone_process() -> Collectives:
    """Makes collectives for work that this process does by itself, even if it is part of a job.

    Returns:
        Collectives of size 1, on the NumPy platform. They never communicate.
    """
    return Collectives(LonePlatform())


@cache_until_reset
def backends() -> dict[str, Backend]:
    """Lists every declared backend, whether or not its framework is installed. It creates none, and imports none.

    Returns:
        The backends by name, NumPy's first.
    """
    plugins = installed_plugins()
    found = {_FALLBACK.name: _FALLBACK}
    for declaration in sorted(declarations("hyperpar_backend", Backend), key=_claim_order):
        backend = declaration.item
        if backend.name in found:
            plugins.report_broken(declaration.plugin, f"another plugin already provides the backend {backend.name!r}")
        elif not backend.modules:
            plugins.report_broken(declaration.plugin, "its backend names no framework module")
        else:
            found[backend.name] = backend
    return found


def unwrap_name(name: str) -> str:
    """Removes from a leaf's name the parts that any framework's wrappers add. It imports no framework.

    Args:
        name: The leaf's name.

    Returns:
        The name after every declared backend's `unwrap_name`.
    """
    for backend in backends().values():
        name = backend.unwrap_name(name)
    return name


def _claim_order(declaration: Declaration[Backend]) -> tuple[int, bool, str]:
    """Among plugins of one priority, the one that is named after its backend has the first claim to that name."""
    has_another_name = declaration.plugin != declaration.item.name
    return declaration.priority, has_another_name, declaration.plugin


def backend_named(name: str) -> Backend:
    """Imports nothing."""
    if name not in backends():
        raise PlatformError(f"there is no platform {name!r}; the platforms are: {', '.join(backends())}")
    if not is_installed(backends()[name]):
        raise PlatformError(f"{backends()[name].modules[0]} is not installed; install hyperpar[{name}]")
    return backends()[name]


def is_imported(backend: Backend) -> bool:
    return sys.modules.get(backend.modules[0]) is not None


def is_installed(backend: Backend) -> bool:
    if is_imported(backend):
        return True
    spec = find_spec(backend.modules[0])
    return spec is not None and spec.origin is not None  # a bare folder of that name is not the framework


def _frameworks() -> list[Backend]:
    return [backend for backend in backends().values() if backend is not _FALLBACK]


def _spans_processes(platform: Platform) -> bool:
    return (platform.membership() or (0, 1))[1] > 1


def _owners(value: Any, depth: int) -> Iterator[str]:
    packages = {str(kind.__module__).partition(".")[0] for kind in type(value).__mro__}
    if owners := [backend.name for backend in backends().values() if packages.intersection(backend.modules)]:
        yield from owners
    elif isinstance(value, Sharded):
        yield from _owners(value.local, depth + 1)
    elif depth < MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _owners(item, depth + 1)


def _only(names: list[str], because: str) -> Platform:
    if len(names) > 1:
        raise PlatformError(
            f"cannot choose a platform: {', '.join(names)} {because}. "
            f"Name one, as in hyperpar.init({names[0]!r}), or set {ENVIRONMENT_VARIABLE}"
        )
    return _by_name(names[0])


def _by_name(name: str, origin: str = "") -> Platform:
    if _started is not None and _started.name == name:
        return _started
    for listener in lifecycle.platform_listeners:
        listener(name)
    if name not in _created:
        _created[name] = _create(name, origin)
    return _created[name]


def _create(name: str, origin: str) -> Platform:
    backend = backends().get(name)
    if backend is None:
        reason = installed_plugins().broken.get(name)
        problem = f"the plugin {name!r} is broken ({reason})" if reason else f"unknown platform {name!r}"
        raise PlatformError(f"{problem}{origin}; expected one of: {', '.join(backends())}")
    if not is_installed(backend):
        usable = ", ".join(other.name for other in backends().values() if is_installed(other))
        raise PlatformError(
            f"platform {name!r}{origin} needs {backend.modules[0]}, which is not installed. "
            f"Install it (the extra is hyperpar[{name}]), or choose one of: {usable}"
        )
    try:
        return backend.create()
    except Exception as error:
        raise PlatformError(f"platform {name!r} failed to load: {type(error).__name__}: {error}") from error
