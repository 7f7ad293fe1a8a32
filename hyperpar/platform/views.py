"""How a backend shows the core what is in a native object: tensors as boxes, containers as named children."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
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
    """One tensor as this process sees it. Making a view moves no data, and is done for every tensor at every save.

    A subclass sets `shape`, `dtype` and `boxes`, and implements `read` and `load`. The other members are optional.

    A save calls `check_readable`, then `prepare_read`, and then `read` or `start_copy` for the boxes that this rank is
    to write, if any. A load calls `check_loadable` on every view of the state before it changes one. It then fills each
    through `start_load` or `load_together`, whose default calls `load`.

    Examples:
        >>> import numpy as np
        >>> class ListView(TensorView):
        ...     dtype = "int64"
        ...
        ...     def __init__(self, numbers):
        ...         self.numbers = numbers
        ...         self.shape = (len(numbers),)
        ...         self.boxes = (Box.whole(self.shape),)
        ...
        ...     def read(self, box):
        ...         return np.array(self.numbers, np.int64)[box.slices()]
        ...
        ...     def load(self, fill):
        ...         out = np.empty(self.shape, np.int64)
        ...         fill(self.boxes[0], out)
        ...         return out.tolist()
        >>> ListView([5, 6, 7]).read(Box(offset=(1,), size=(2,)))
        array([6, 7])
    """

    shape: Shape
    """The global shape."""

    dtype: str
    """A canonical name from `hyperpar.dtypes`."""

    boxes: tuple[Box, ...]
    """The shards that this process holds. They are disjoint, and each is listed once. Empty boxes may be left out."""

    identity: Hashable | None = None
    """A value that is equal for tied tensors, and for no others, or `None` if ties are unknown.

    Every rank must find the same ties.
    """

    native_name: str | None = None
    """The framework's own name for the tensor, if tensors have one. A checkpoint records it for exports."""

    may_be_shard: str | None = None
    """Why the tensor may be only a part of a larger one, and what to do, if the backend cannot tell.

    A save is then refused, unless the program has put the tensor in a `Sharded` or a `PerRank`.
    """

    on_host: bool = True
    """Whether `read` is a view of host memory. If not, the core reads a bounded slab at a time."""

    immutable: bool = False
    """Whether `load` builds a new tensor that nothing else will see, rather than changing this one."""

    stable: bool = False
    """Whether an array that `read` returned can never change, so that keeping it is as good as a copy."""

    allocate_pinned: Callable[[int], Array] | None = None
    """Allocates the given number of bytes of the host memory into which `start_copy` is fastest.

    The core reuses that memory for every view that has the same function here.
    """

    def check_readable(self) -> None:  # noqa: B027
        """Checks that the tensor can be saved. It is called before anything is written.

        Raises:
            HyperparError: The tensor has no data, for example because it has only a shape so far.
        """

    def check_loadable(self) -> None:  # noqa: B027
        """Checks that the tensor can be loaded. It is called before anything is changed.

        Raises:
            HyperparError: `load` could not restore the tensor exactly.
        """

    def prepare_read(self) -> None:  # noqa: B027
        """Makes the data ready for `read`, for example by reducing partial values.

        It is called in the same order on all ranks that hold the tensor, so it may communicate.
        """

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Gives some of the tensor's data.

        Args:
            box: A box that lies within one of `boxes`.

        Returns:
            An array of the box's size. It may have any strides, and any dtype that is as wide as the tensor's. It
            should be a view of the tensor where that is possible.
        """

    def start_copy(self, box: Box, out: Array) -> Callable[[], object]:
        """Starts to copy some of the tensor's data from a device. By default, it copies at once through `read`.

        Args:
            box: A box that lies within one of `boxes`.
            out: A contiguous array of the box's size, with an opaque dtype that is as wide as the tensor's.

        Returns:
            A function that waits until the copy is complete.
        """
        out[...] = as_raw(self.read(box))
        return lambda: None

    @abstractmethod
    def load(self, fill: Fill) -> Any:
        """Replaces the tensor's data.

        Args:
            fill: The source of the data. Call it for all of `boxes`, either whole or a part at a time.

        Returns:
            The framework's tensor: the same one, changed in place, or a new one.
        """

    def load_together(self, fill: Callable[[Parts], None]) -> Any:
        """Replaces the tensor's data, as `load` does.

        Override it to ask for several boxes at once, so that the stored blocks which they share are read only once.

        Args:
            fill: Takes a list of `(box, out)` pairs, and treats each pair as `Fill` does.

        Returns:
            The framework's tensor: the same one, changed in place, or a new one.
        """
        return self.load(lambda box, out: fill([(box, out)]))

    def start_load(self) -> tuple[Parts, Callable[[], Any]] | None:
        """Offers host memory to load into, so that the core can fill many small tensors with one read.

        The offer must not change the tensor's values, because it may be dropped in favour of `load_together`. The core
        keeps only a few megabytes of started loads at a time.

        Returns:
            An array for each of `boxes`, as `Fill` describes them, and a function that the core calls once they are
            filled, which returns the framework's tensor. `None`, the default, makes the core call `load_together`.
        """
        return None

    def mesh_layout(self) -> MeshLayout | None:
        """Describes the sharding in the mesh notation of `.layout` files.

        Returns:
            The layout, or `None` if there is no mesh or if the notation would not give `boxes`.
        """
        return None


class Branch(NamedTuple):
    """A framework's container, such as a model, taken apart.

    Attributes:
        children: What the container holds. Each key becomes a part of the leaves' names. A child is anything that a
            state may hold, a `TensorView`, a `Kept` or a `Growing`.
        rebuild: Takes the loaded children under the same keys, and returns the container: the same one, updated, or a
            new one.
    """

    children: Mapping[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


@dataclass(frozen=True, eq=False)
class Kept:
    """A child of a `Branch` that is never saved, such as a function. A load leaves it as it is, and lists it as kept.

    Args:
        value: What `rebuild` gets back under the child's key.
        warning: What a load should warn of, if the program may go wrong because the child is not restored. The
            children that share a warning are named together, before it. If that is slow to find out, give a function
            that returns the warning or None. Only a load calls it, at its end.
        error: For a child that must be restored and cannot be, why not and what to do. A save or a load is then
            refused, unless it ignores the child.
    """

    value: Any
    warning: str | Callable[[], str | None] | None = None
    error: str | None = None


@dataclass(frozen=True, eq=False)
class Growing:
    """A child of a `Branch` that may hold more in a running object than in a fresh one, as a metric's list does.

    A load takes the child's structure from the checkpoint, and makes the tensors that are lacking.

    Args:
        value: What the object holds now. `rebuild` gets its loaded form under the child's key. A `Kept` around
            an empty tensor stands for a place that holds nothing yet. It is not saved, and it takes a tensor on the
            same device if one is stored.
        any_shape: Whether its tensors take the stored shape and dtype, as a metric's sums do. Otherwise only an empty
            tensor takes another shape. A tensor that differs is replaced by a new one on the same device.
    """

    value: Any
    any_shape: bool = False


class ProgramBranch(Branch):
    """A `Branch` of a container that mixes state with parts of the program, such as functions and static sizes."""

    static: Mapping[str, Any] = MappingProxyType({})
    """Values that are built into the container, and that `repr` shows in full. A load warns if one has changed."""

    def keep(self, value: Any) -> Kept | None:
        """Decides about an object that cannot be stored, among the children or in their dicts, lists and tuples.

        Args:
            value: The object.

        Returns:
            The object as a `Kept`, or `None` to refuse it.
        """
        return None
