"""What a plugin implements. Its entry module, in the `hyperpar` entry-point group, must not import its framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy

from hyperpar.platform.launchers import Launch
from hyperpar.platform.protocol import Platform

PROJECT = "hyperpar"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@dataclass(frozen=True)
class Backend:
    """A platform that has not been imported yet."""

    name: str
    modules: tuple[str, ...]
    """Top-level modules whose classes belong to this backend. The first is the framework itself."""
    create: Callable[[], Platform]
    """Imports the framework and returns its platform. Called at most once."""
    preload: tuple[str, ...] = ()
    """More modules for `hyperpar run` to import before it forks workers."""
    service: str | None = None
    """A module that `hyperpar run` starts beside rank 0, to listen on the job's port."""
    variables: Callable[[Launch], Mapping[str, str]] = lambda launch: {}
    """What `hyperpar run` adds to a worker's environment, beyond torchrun's variables."""


@hookspec
def hyperpar_backend() -> Backend | None:
    """Declares the plugin's backend."""


@hookspec
def hyperpar_formats() -> list[Any] | None:
    """Declares checkpoint formats, each a `hyperpar.formats.api.Format`."""


@hookspec
def hyperpar_parsers() -> list[Any] | None:
    """Declares parsers of training configs, each a `hyperpar.planner.Parser`."""
