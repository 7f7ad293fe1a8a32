"""The order of a checkpoint's leaves.

Tensors and plain values are stored apart, so only the records of their containers say how they alternated.
"""

from collections.abc import Iterable
from typing import Any

from hyperpar.metadata import Container, ContainerKind, Metadata, enclosing_names
from hyperpar.platform import codec
from hyperpar.state.paths import Path, encode_key, key_text


def saved_order(metadata: Metadata) -> list[str]:
    """The names of the leaves in the order that the state had, as far as the checkpoint tells."""
    if not metadata.containers:
        return list(metadata.names)
    numbers: dict[str, int] = {}

    def number_all_under(outermost: str) -> None:
        waiting = [outermost]
        while waiting:
            name = waiting.pop()
            if name not in numbers:
                numbers[name] = len(numbers)
                keys = [key for container in metadata.containers.get(name, ()) for key in container.keys]
                waiting += [_child_name(name, codec.decode(key)) for key in reversed(keys)]

    def number_of(name: str) -> int:
        """A leaf that no container lists, such as an optimizer's slot, goes with whatever encloses it."""
        if name in numbers:
            return numbers[name]
        places = list(enclosing_names(name))
        for place in reversed(places):
            if place in metadata.containers:
                number_all_under(place)
        nearest = next((place for place in places if place in numbers), name)
        return numbers.setdefault(nearest, len(numbers))

    return sorted(metadata.names, key=number_of)


def containers_along(paths: Iterable[Path]) -> dict[str, list[Container]]:
    """The records of the containers that lead to some leaves, for a format that lists its leaves in their order."""
    found: dict[str, tuple[ContainerKind, dict[Any, None]]] = {}
    for path in paths:
        name = ""
        for kind, key in path:
            _, keys = found.setdefault(name, (kind, {}))
            keys[key] = None
            name = _child_name(name, key)
    return {name: [Container(kind, None, list(map(encode_key, keys)))] for name, (kind, keys) in found.items()}


def _child_name(name: str, key: Any) -> str:
    return f"{name}.{key_text(key)}" if name else key_text(key)
