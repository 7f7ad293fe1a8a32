"""Runs a read plan: moves the stored data into the state's tensors."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from hyperpar import dtypes
from hyperpar.checkpoint.loading.filling import fill
from hyperpar.errors import PlatformError
from hyperpar.formats.reader import Reader
from hyperpar.platform import Parts, TensorView
from hyperpar.reshard.bindings import Binding, DirectBinding
from hyperpar.reshard.read_plan import ReadPlan
from hyperpar.state.leaves import Leaves

# Small tensors are read in batches, since Python's work on each would otherwise take longer than its bytes do.
_SMALL_ELEMENTS = 256 << 10
_BATCH_ELEMENTS = 2 << 20


def execute(plan: ReadPlan, leaves: Leaves, reader: Reader) -> dict[str, Any]:
    """Fills the tensors, and returns the framework's own object for each, by name."""
    reader.prefetch(plan.stored_boxes())
    loaded: dict[str, Any] = {}
    batch = _Batch(reader, loaded)
    for name, binding in plan.bindings.items():
        view = leaves.tensors[name]
        if isinstance(binding, DirectBinding) and batch.try_add(name, binding.stored_name, view):
            continue
        batch.run()  # the reads must come in the order that was announced
        loaded[name] = view.load_together(partial(_fill, reader, binding, view))
    batch.run()

    # An alias may be another object over the same memory. It stays, unless that memory could not be written.
    for alias, name in plan.aliases.items():
        if loaded[name] is not leaves.originals[name]:
            loaded[alias] = loaded[name]
    return loaded


class _Batch:
    """Small tensors whose loads have been started."""

    def __init__(self, reader: Reader, loaded: dict[str, Any]) -> None:
        self._reader = reader
        self._loaded = loaded
        self._requests: list[tuple[str, Parts]] = []
        self._finishers: list[tuple[str, Callable[[], Any]]] = []
        self._elements = 0

    def try_add(self, name: str, stored_name: str, view: TensorView) -> bool:
        """Returns False if the tensor is large, or its backend has no memory to offer."""
        elements = prod(view.shape)
        started = view.start_load() if elements <= _SMALL_ELEMENTS else None
        if started is None:
            return False
        parts, finish = started
        self._requests.append((stored_name, _raw_parts(view, parts)))
        self._finishers.append((name, finish))
        self._elements += elements
        if self._elements >= _BATCH_ELEMENTS:
            self.run()
        return True

    def run(self) -> None:
        if not self._requests:
            return
        self._reader.read_many(self._requests)
        for name, finish in self._finishers:
            self._loaded[name] = finish()
        self._requests = []
        self._finishers = []
        self._elements = 0


def _fill(reader: Reader, binding: Binding, view: TensorView, parts: Parts) -> None:
    fill(reader, binding, _raw_parts(view, parts))


def _raw_parts(view: TensorView, parts: Parts) -> Parts:
    """What a backend offered, checked, and in the form that readers take."""
    raw_dtype = dtypes.raw_dtype(view.dtype)
    raw_parts = []
    for box, out in parts:
        if out.shape != box.size or out.itemsize != raw_dtype.itemsize:
            raise PlatformError(
                f"the backend gave {out.dtype}{list(out.shape)} to hold {box}; this is a fault in its plugin"
            )
        if out.size:
            raw_parts.append((box, out.view(raw_dtype)))
    return raw_parts
