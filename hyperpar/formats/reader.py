"""The reader interface: a checkpoint in any format, as the code that loads, compares and converts sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.metadata import Metadata
from hyperpar.platform import Parts


class Part(NamedTuple):
    """Where one tile of a tensor is stored.

    Args:
        box: The tile.
        file: The name of its file.
        rank: The rank that wrote it, if that is known.
    """

    box: Box
    file: str
    rank: int | None = None


class Reader(ABC):
    """An open checkpoint: its metadata, and a way to read boxes of its tensors.

    A format sets `metadata`, and implements `read`, `tiles` and `find_damage`. A load calls, in this order,
    `other_views`, `check_files`, `joined`, `prefetch`, and then `read` or `read_many` for each tensor. Every rank has a
    reader of its own, and no method may communicate.
    """

    metadata: Metadata

    @abstractmethod
    def read(self, name: str, parts: Parts) -> None:
        """Reads some boxes of one tensor.

        Args:
            name: A key of `metadata.tensors`.
            parts: Pairs of a box, which is not empty, and the array to fill with it. The array has the box's size and
                any strides. Its dtype is opaque but as wide as the tensor's, so copy bits, and never convert values.

        Raises:
            DamagedError: If the data is missing or fails its checksum.
        """

    @abstractmethod
    def tiles(self, name: str) -> Iterable[Part]:
        """Says how a tensor is stored, for `hyperpar inspect`.

        Args:
            name: A key of `metadata.tensors`.

        Returns:
            Its tiles.
        """

    @abstractmethod
    def find_damage(self) -> Iterator[str]:
        """Reads everything, for `hyperpar verify`.

        Returns:
            A sentence on each fault.
        """

    def read_many(self, requests: Sequence[tuple[str, Parts]]) -> None:
        """Reads many small tensors. Override it if they can be read more quickly together.

        Args:
            requests: The arguments of `read`, for each tensor.
        """
        for name, parts in requests:
            self.read(name, parts)

    def prefetch(self, wanted: Iterable[tuple[str, Box]]) -> None:  # noqa: B027
        """Announces the reads to come, so that a remote file can be fetched ahead of them.

        Args:
            wanted: Each tensor's name and box, in the order in which they will be read.
        """

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:  # noqa: B027
        """Checks quickly that the files are there, before a load changes anything.

        Args:
            rank: This rank, which need check only its share of the files.
            world_size: The number of ranks that share the work.

        Raises:
            DamagedError: If a file is missing, or has the wrong size.
        """

    def other_views(self) -> Sequence["Reader"]:
        """Offers the same checkpoint under other names, such as those that its own tool uses.

        A load takes the view whose names fit the state best, and this reader wins a tie.

        Returns:
            A reader for each view. Most formats have none.
        """
        return ()

    def joined(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> "Reader":
        """Joins the ranks' parts into whole tensors, in a format whose files do not say how they were split.

        Args:
            rules: The user's rules, of which the `Merge` rules say how.
            ignore: Says which names need not be joined.

        Returns:
            A reader of whole tensors. For most formats that is this one.
        """
        return self


def read_box(reader: Reader, name: str, box: Box) -> Array:
    """A box of a tensor, as a new array of an opaque dtype."""
    out = np.empty(box.size, dtypes.raw_dtype(reader.metadata.tensors[name].dtype))
    if out.size:
        reader.read(name, [(box, out)])
    return out


def read_tensor(reader: Reader, name: str) -> Array:
    """A whole tensor, as a new array of its own dtype."""
    tensor = reader.metadata.tensors[name]
    return read_box(reader, name, Box.whole(tensor.shape)).view(dtypes.numpy_dtype(tensor.dtype))
