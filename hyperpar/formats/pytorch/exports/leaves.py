"""Puts each stored leaf back into the containers that a PyTorch program had it in."""

from collections.abc import Sequence
from functools import cache

from hyperpar.formats.pytorch.exports.contents import Entry, Stored, path_of
from hyperpar.formats.reader import Reader
from hyperpar.metadata import ContainerKind, enclosing_names
from hyperpar.platform import codec
from hyperpar.state.paths import Path, key_text, stored_path

_TORCH = "torch"
_NUMPY = "numpy"


class Leaves:
    """Makes the entries of one checkpoint.

    Args:
        reader: The checkpoint.
        model_prefixes: Where its optimizers' models are.
    """

    def __init__(self, reader: Reader, model_prefixes: Sequence[str]) -> None:
        self._reader = reader
        self._metadata = reader.metadata
        self._model_prefixes = model_prefixes
        self._children = cache(self._list_children)
        platforms = {self._metadata.tensor_platform, *(origin.platform for origin in self._metadata.origins.values())}
        self._is_from_torch = _TORCH in platforms

    def entry(self, name: str) -> Entry:
        path = self._path(name)
        if not self._is_from_torch:  # other frameworks keep weights in tuples, which DCP would not look into
            path = tuple(("list" if kind == "tuple" else kind, key) for kind, key in path)
        if name in self._metadata.values:
            return Entry(path, self._metadata.values[name], name)
        # Without an optimizer, NumPy's arrays are more likely weights than a PyTorch program's own bookkeeping.
        is_bookkeeping = bool(self._model_prefixes) or any(kind == "tuple" for kind, _ in path)
        return Entry(path, Stored(self._reader, name), name, is_numpy=is_bookkeeping and self._is_numpy(name))

    def _is_numpy(self, name: str) -> bool:
        origin = self._metadata.origins.get(name)
        is_numpy = self._metadata.tensor_platform == _NUMPY if origin is None else origin.platform in (_NUMPY, None)
        return is_numpy and self._is_from_torch

    def _path(self, name: str) -> Path:
        if name in self._metadata.origins or name in self._metadata.values:
            return stored_path(self._metadata, name)
        path, rest, is_in_object = self._recorded_path(name)
        is_in_tuple = any(kind == "tuple" for kind, _ in path)
        # Programs rely on a plain tree of tensors coming out of `dcp_to_torch_save` under its dotted names.
        if path and not rest and (is_in_object or is_in_tuple or self._model_prefixes):
            return path
        prefix = max((prefix for prefix in self._model_prefixes if name.startswith(prefix)), key=len, default="")
        return (*path_of(prefix), ("dict", name.removeprefix(prefix)))

    def _recorded_path(self, name: str) -> tuple[Path, str, bool]:
        """As much of the path as the containers tell, the rest of the name, and whether any of them had a class."""
        path: Path = ()
        rest = name
        place = ""
        is_in_object = False
        while rest:
            children = self._children(place)
            key = next((outer for outer in enclosing_names(rest) if outer and outer in children), None)
            if key is None:
                break
            is_in_object |= self._metadata.containers[place][0].type_name is not None
            path += (children[key],)
            rest = rest.removeprefix(key).removeprefix(".")
            place = f"{place}.{key}" if place else key
        return path, rest, is_in_object

    def _list_children(self, place: str) -> dict[str, tuple[ContainerKind, object]]:
        levels = [
            (container.kind, codec.decode(key))
            for container in self._metadata.containers.get(place, ())
            for key in container.keys
        ]
        return {key_text(key): (kind, key) for kind, key in levels}
