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
_GATHER = (
    "open the directory that has every rank's file, or load them in PyTorch and save with "
    "torch.distributed.checkpoint or hyperpar.save"
)


class UnreadObjects:
    """Collects them while a tree is walked."""

    def __init__(self) -> None:
        self._entries: list[str] = []
        self._counts: Counter[str] = Counter()
        self._slices: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        if is_slice(value):
            self._slices.add(value.name.rpartition(".")[2])
        self._add(name or "the value", _kind_of(value))

    def add_key(self, name: str, key: Any) -> None:
        self._add(f"an entry of {name or 'the dict'}", f"key that is a {_kind_of(key)}")

    def entries(self) -> list[str]:
        rests = {kind: count - _MAX_LISTED_OF_A_KIND for kind, count in self._counts.items()}
        return self._entries + [f"each of {rest:,} more (a {kind})" for kind, rest in rests.items() if rest > 0]

    def notes(self, file: str) -> list[str]:
        if not self._slices:
            return []
        classes = " and ".join(sorted(self._slices))
        return [f"{file} is one rank's slice of a checkpoint, since it holds a {classes}; {_GATHER}"]

    def _add(self, name: str, kind: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _MAX_LISTED_OF_A_KIND:
            self._entries.append(f"{name} (a {kind})")


def is_slice(value: Any) -> bool:
    """Whether it is one rank's part of a distributed tensor."""
    return isinstance(value, Inert) and value.name.rpartition(".")[2] in _SLICES


def lone_object_error(value: Inert, path: str) -> UnsupportedFormatError:
    """The error for a file that holds one object, and so nothing that can be read."""
    if is_slice(value):
        return UnsupportedFormatError(f"{path} is one rank's slice of a {value.name:.200}; {_GATHER}")
    is_module = {"_parameters", "_modules"} <= value.attributes.keys()
    what = f"a whole pickled module, {value.name:.200}" if is_module else f"only a {_kind_of(value)}"
    instead = "torch.save(module.state_dict(), path)" if is_module else "its tensors and plain values in a dict"
    return UnsupportedFormatError(
        f"{path} holds {what}, and reading a file never runs code; if you trust it, load it with "
        f"torch.load(path, weights_only=False), and save {instead}"
    )


def _kind_of(value: Any) -> str:
    if isinstance(value, Inert):
        return _KINDS.get(value.name) or f"pickled {value.name:.200}"
    return "tensor" if isinstance(value, FileArray) else f"{type(value).__name__} of objects"
