"""A build puts loaded leaves back into the part of a state that they came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Loaded:
    leaves: Mapping[str, Any]
    replaced: int = 0
    """Counts immutable tensors, so that a container can tell whether it holds any."""
    changed: set[int] = field(default_factory=set)
    """The ids of containers that were updated in place. One may serve as the template in two places."""


Build = Callable[[Loaded], Any]


def absorbing(container: Any, build: Build) -> Build:
    """An object that takes new tensors into itself hides their replacement from the containers around it."""

    def absorb(loaded: Loaded) -> Any:
        replaced = loaded.replaced
        result = build(loaded)
        if result is container:
            loaded.replaced = replaced
        return result

    return absorb
