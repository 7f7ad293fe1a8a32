"""Tells the user about the pickled objects that are not read."""

from collections import Counter
from typing import Any

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.inert import Inert

_MAX_LISTED_OF_A_KIND = 10
_SLICES = ("DTensor", "ShardedTensor")
_KINDS = {
    "torch._utils._rebuild_sparse_tensor": "sparse tensor",
    "torch._utils._rebuild_sparse_csr_tensor": "sparse tensor",
    "torch._utils._rebuild_qtensor": "quantized tensor",
    "torch._utils._rebuild_nested_tensor": "nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "meta tensor, which has no data",
    "torch._utils._rebuild_tensor_v2": "tensor of a kind that hyperpar lacks",
    "torch._utils._rebuild_tensor_v3": "tensor of a kind that hyperpar lacks",
    "numpy.core.multiarray._reconstruct": "NumPy array that holds no numbers",
    "numpy._core.multiarray._reconstruct": "NumPy array that holds no numbers",
}


class UnreadObjects:
    """Collects them while a tree is walked."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}
        """The first few of each kind."""
        self._counts: Counter[str] = Counter()
        self._has_module = False
        self._slice_class: str | None = None

    def add(self, name: str, value: Any) -> None:
        if is_slice(value):
            self._slice_class = value.name
        self._has_module |= _is_module(value)
        self._add(name, _kind_of(value))

    def add_key(self, name: str, key: Any) -> None:
        self._add(name, f"part of it, whose key is a {_kind_of(key)}")

    def entries(self) -> list[str]:
        """Each starts with a name, so that it can be given a prefix."""
        entries = []
        for kind, names in self._names.items():
            entries += [f"{name} (a {kind})".lstrip() for name in names]
            rest = self._counts[kind] - len(names)
            if rest:
                entries[-1] = f"{names[-1]} (a {kind}, like {rest:,} more after it)"
        return entries

    def notes(self, file: str) -> list[str]:
        notes = [] if self._slice_class is None else [slice_message(file, self._slice_class)]
        if self._has_module:
            notes.append(f"{file} holds a whole pickled module; {_how_to_save('its state_dict() in its place')}")
        return notes

    def _add(self, name: str, kind: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _MAX_LISTED_OF_A_KIND:
            self._names.setdefault(kind, []).append(name)


def is_slice(value: Any) -> bool:
    """Whether it is one rank's part of a distributed tensor."""
    return isinstance(value, Inert) and value.name.rpartition(".")[2] in _SLICES


def slice_message(file: str, class_name: str) -> str:
    return (
        f"{file} is one rank's slice of a checkpoint, since it holds a {class_name:.200}; open the directory that has "
        "every rank's file, or load each on its rank in PyTorch and save with hyperpar.save"
    )


def lone_object_error(value: Inert, path: str) -> UnsupportedFormatError:
    """The error for a file that holds one object, and so nothing that can be read."""
    if is_slice(value):
        return UnsupportedFormatError(slice_message(path, value.name))
    if _is_module(value):
        remedy = _how_to_save("its state_dict()")
        return UnsupportedFormatError(f"{path} holds a whole pickled module, {value.name:.200}; {remedy}")
    remedy = _how_to_save("its tensors and plain values in a dict")
    return UnsupportedFormatError(f"{path} holds only a {_kind_of(value)}; {remedy}")


def _how_to_save(what: str) -> str:
    return (
        "reading a file never runs code, so if you trust it, load it with torch.load(path, weights_only=False), "
        f"and save {what}"
    )


def _is_module(value: Any) -> bool:
    return isinstance(value, Inert) and {"_parameters", "_modules"} <= value.attributes.keys()


def _kind_of(value: Any) -> str:
    if isinstance(value, Inert):
        return _KINDS.get(value.name) or f"pickled {value.name:.200}"
    return "tensor" if isinstance(value, FileArray) else f"{type(value).__name__} of objects"
