"""Moves the data of matched leaves into the state's tensors."""

from functools import partial
from typing import Any

from hyperpar import dtypes
from hyperpar.checkpoint.loading.binding import Binding
from hyperpar.checkpoint.loading.matching import Matching
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.template import Template
from hyperpar.errors import PlatformError
from hyperpar.platform import Parts


def read_leaves(template: Template, matching: Matching, source: Source) -> dict[str, Any]:
    """Fills the tensors; returns them and the plain values, for `template.rebuild`."""
    tensors = template.tensors
    bindings = {name: binding for name, binding in matching.bindings.items() if name not in matching.aliases}
    source.prepare(
        read
        for name, binding in bindings.items()
        for box in tensors[name].boxes
        if box.volume
        for read in binding.reads(box)
    )
    leaves = {
        name: tensors[name].load_together(partial(_fill, binding, dtypes.itemsize(tensors[name].dtype)))
        for name, binding in bindings.items()
    }
    # An alias may be another object over the same memory; it stays, unless that memory could not be written.
    for alias, name in matching.aliases.items():
        if leaves[name] is not template.originals[name]:
            leaves[alias] = leaves[name]
    return leaves | matching.values


def _fill(binding: Binding, itemsize: int, parts: Parts) -> None:
    for box, out in parts:
        if out.shape != box.size or out.itemsize != itemsize:
            raise PlatformError(
                f"the backend gave {out.dtype}{list(out.shape)} to hold {box}; this is a fault in its plugin"
            )
    binding.fill_together([(box, dtypes.as_raw(out)) for box, out in parts if out.size])
