"""The path to a leaf: the containers and keys that lead to it, and the name that they give it."""

from enum import Enum
from typing import Any

import msgspec
import numpy as np

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.metadata import ContainerKind, Metadata, Origin
from hyperpar.platform import codec
from hyperpar.platform.stand_ins import stand_in_for
from hyperpar.state.containers import is_plain_key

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
    if isinstance(key, Enum | str) or is_plain_key(key):
        text = str(key if _is_text(key) else _as_stored(key))
        if codec.is_unicode(text):
            return text
    raise InvalidValueError(f"a key must be a string, a number or another plain value, found {key!a:.80}")


def encode_key(key: Any) -> Any:
    if type(key) is str or type(key) is int:
        return codec.encode(key)
    return key_text(key) if _is_text(key) or not is_plain_key(key) else codec.encode(key)


def _is_text(key: Any) -> bool:
    return isinstance(key, str) and not isinstance(key, Enum)


def _as_stored(key: Any) -> Any:
    """A key must give the same name as what a checkpoint holds for it does, which may have stand-ins in it."""
    if type(key) in (tuple, frozenset):
        return type(key)(map(_as_stored, key))
    if type(key) in codec.SCALARS or isinstance(key, np.generic):
        return key
    return codec.decode(codec.encode(key)) if stand_in_for(key) is not None else key


def stored_path(metadata: Metadata, name: str) -> Path:
    """The path that a stored leaf had when it was saved."""
    origin = metadata.origins.get(name)
    path: Path
    if origin is None:
        path = tuple(("dict", key) for key in name.split("."))
    else:
        path = tuple((kind, codec.decode(key)) for kind, key in origin.path)
    if len(path) > codec.MAX_DEPTH or not is_hashable(path):
        raise DamagedError(f"the checkpoint {metadata.location} has an invalid path for {name!r:.80}")
    return path


def is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
