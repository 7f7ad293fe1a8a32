"""How a backend shows the core what is in a native object: tensors as boxes, containers as named children."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from hyperpar.dtypes import Array, as_raw
from hyperpar.layout import Box, MeshLayout, Shape

Fill = Callable[[Box, Array], None]
"""`fill(box, out)` writes that box of the stored tensor into `out`, and has finished when it returns.

`out` has the box's size, any strides, and any dtype as wide as the tensor's.
"""

Parts = Sequence[tuple[Box, Array]]
"""Disjoint boxes of one tensor, each with the array that is to hold it."""


class TensorView(ABC):
    """One tensor as this process sees it. Making a view moves no data, and is done for every tensor on every save."""

    shape: Shape
    """The global shape."""

    dtype: str
    """A canonical name from `hyperpar.dtypes`."""

    boxes: tuple[Box, ...]
    """The parts this process holds: disjoint, each listed once. Empty boxes may be left out."""

    identity: Hashable | None = None
    """Equal for tensors that are one and the same (tied weights), on every rank; None if unknown."""

    on_host: bool = True
    """Whether `read` is a view of host memory. If not, the core reads a bounded slab at a time."""

    immutable: bool = False
    """Whether `load` builds a new tensor that nothing else will see, rather than changing this one."""

    stable: bool = False
    """Whether an array that `read` returned can never change, so that keeping it is as good as a copy."""

    allocate_pinned: Callable[[int], Array] | None = None
    """Makes that many bytes of the host memory that `start_copy` is fastest with. The core keeps it, by function."""

    def check_readable(self) -> None:  # noqa: B027
        """Raises if the tensor has no data to save, as with a meta tensor."""

    def check_loadable(self) -> None:  # noqa: B027
        """Raises if `load` could not restore the tensor exactly. Called before anything is changed."""

    def prepare_read(self) -> None:  # noqa: B027
        """Called before `read`, in the same order on all ranks that hold the tensor, so it may communicate."""

    @abstractmethod
    def read(self, box: Box) -> Array:
        """The data of `box`, which lies within one of `boxes`: any strides, and any dtype of the right width."""

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        """Starts to copy `box` from a device into `out`, which is contiguous; returns what waits for the end."""
        out[...] = as_raw(self.read(box))
        return lambda: None

    @abstractmethod
    def load(self, fill: Fill) -> Any:
        """Gets the data of all of `boxes` from `fill`, whole or in parts, and returns the native tensor."""

    def load_together(self, fill: Callable[[Parts], None]) -> Any:
        """As `load`. Override it to offer several boxes at once, so that the blocks they share are read once."""
        return self.load(lambda box, out: fill([(box, out)]))

    def start_load(self) -> tuple[Parts, Callable[[], Any]] | None:
        """Offers host memory to load into, so that the core can fill many small tensors with one read.

        The core calls either this or `load_together`. It keeps only a few megabytes of started loads at a time.

        Returns:
            An array for each of `boxes`, as `Fill` describes them, and a function that the core calls once they are
            filled, which returns the native tensor. None, the default, makes the core call `load_together`.
        """
        return None

    def mesh_layout(self) -> MeshLayout | None:
        """The sharding in mesh notation; None if there is no mesh, or the notation would not give `boxes`."""
        return None


class Branch(NamedTuple):
    """A model, a pytree node or another container."""

    children: Mapping[Any, Any]
    """Each key becomes a part of the leaves' names. A child is anything a state may hold, or a `TensorView`."""

    rebuild: Callable[[dict[Any, Any]], Any]
    """Takes the loaded children under the same keys, and returns the container: itself, updated, or a new one."""
