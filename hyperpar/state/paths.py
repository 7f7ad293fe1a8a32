"""The path to a leaf: the containers and keys that lead to it, and the name that they give it."""

from collections.abc import Hashable
from enum import Enum
from typing import Any

import msgspec

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.metadata import ContainerKind, Metadata, Origin
from hyperpar.platform import codec
from hyperpar.state.containers import is_plain

Path = tuple[tuple[ContainerKind, Any], ...]
"""A container's kind and the key within it, for each level from the root."""


class Position(msgspec.Struct, frozen=True):
    """A place in a state."""

    name: str = ""
    path: Path = ()
    in_object: bool = False
    """Whether it is within the contents of an object that grows, such as a `state_dict`."""

    @property
    def prefix(self) -> str:
        """What the names of its children start with."""
        return f"{self.name}." if self.path else ""

    def child(self, kind: ContainerKind, key: Any) -> "Position":
        return Position(self.prefix + key_text(key), (*self.path, (kind, key)), self.in_object)

    def origin(self, platform: str | None = None) -> Origin:
        return Origin([(kind, encode_key(key)) for kind, key in self.path], platform)

    def value_origin(self) -> Origin | None:
        """A plain value needs an origin only if splitting its name at the dots would not give its path."""
        for kind, key in self.path:
            if kind != "dict" or type(key) is not str or "." in key:
                return self.origin()
        return None


def key_text(key: Any) -> str:
    """How a key appears in a leaf's name."""
    if type(key) is int or (type(key) is str and key.isascii()):  # nearly all keys are
        return str(key)
    if isinstance(key, Enum):
        return str(key.value if isinstance(key, str | int) else key.name)
    if (isinstance(key, str) or is_plain(key)) and codec.is_unicode(str(key)):
        return str(key)
    raise InvalidValueError(f"a key must be a string or a number, found {key!a:.80}")


def encode_key(key: Any) -> Any:
    return codec.encode(key) if is_plain(key) else key_text(key)


def stored_path(metadata: Metadata, name: str) -> Path:
    """The path that a stored leaf had when it was saved."""
    origin = metadata.origins.get(name)
    path: Path
    if origin is None:
        path = tuple(("dict", key) for key in name.split("."))
    else:
        path = tuple((kind, codec.decode(key)) for kind, key in origin.path)
    if len(path) > codec.MAX_DEPTH or not all(isinstance(key, Hashable) for _, key in path):
        raise DamagedError(f"the checkpoint {metadata.location} has an invalid path for {name!r:.80}")
    return path
