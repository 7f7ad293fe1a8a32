"""What a plugin declares about a framework without importing it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hyperpar.platform.launchers import Launch
from hyperpar.platform.protocol import Platform


@dataclass(frozen=True)
class Backend:
    """A platform that has not been imported yet. A plugin returns one from its `hyperpar_backend` hook."""

    name: str
    """What users call the platform, as in `hyperpar.init(name)`."""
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
    unwrap_name: Callable[[str], str] = lambda name: name
    """Removes from a leaf's name the parts that the framework's wrappers add.

    It must not import the framework, because a checkpoint may be read where that is not installed.
    """
