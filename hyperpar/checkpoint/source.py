"""A source of boxes: a checkpoint in any format, as the code that loads, compares and converts sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.dtypes import Array
from hyperpar.layout import Box, Shape
from hyperpar.platform import Parts


class StoredTensor(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Part(NamedTuple):
    """Where a box of a tensor is stored."""

    box: Box
    file: str
    rank: int | None = None


class Source(ABC):
    location: str
    format: str
    tensors: Mapping[str, StoredTensor]
    """Tied names included."""
    ties: Mapping[str, str] = MappingProxyType({})
    """Alias -> the name under which the data is stored."""
    values: Mapping[str, Any] = MappingProxyType({})
    origins: Mapping[str, Origin] = MappingProxyType({})
    per_rank: Mapping[str, Sequence[int]] = MappingProxyType({})
    """Tensors of bytes that hold one record for each rank: name -> the records' lengths."""
    details: Mapping[str, str | int] = MappingProxyType({})
    """Facts about the checkpoint, for people."""
    step: int | None = None
    """The training step, if the checkpoint records one."""
    fingerprint: str = ""
    """Differs between checkpoints, so that ranks can tell that they opened the same one."""
    unchecked: str | None = None
    """What `find_damage` cannot notice, for people."""
    unread: Sequence[str] = ()
    """Parts of the checkpoint that hyperpar cannot read, and so does not show."""
    keeps_vacancies = False
    """Whether None and empty containers are always stored. If not, their absence means nothing."""

    @abstractmethod
    def read_into(self, name: str, box: Box, out: Array) -> None:
        """Fills `out`, which has the box's size, a raw dtype and any strides. The box is not empty."""

    @abstractmethod
    def parts(self, name: str) -> Iterable[Part]: ...

    @abstractmethod
    def find_damage(self) -> Iterator[str]:
        """Reads everything, and describes each fault."""

    def read_together(self, name: str, parts: Parts) -> None:
        for box, out in parts:
            self.read_into(name, box, out)

    def merged(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> "Source":
        """Itself, unless it holds ranks' parts that only rules can join."""
        return self

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:  # noqa: B027
        """Raises if a file in this rank's share of them is missing or has the wrong size."""

    def prepare(self, wanted: Iterable[tuple[str, Box]]) -> None:  # noqa: B027
        """Announces the reads to come, in order."""

    def held_whole_by_all(self, name: str) -> bool:
        """Whether every rank that saved held all of the tensor."""
        return True

    def read_box(self, name: str, box: Box) -> Array:
        """A new array, of a raw dtype."""
        out = np.empty(box.size, dtypes.raw_dtype(self.tensors[name].dtype))
        if out.size:
            self.read_into(name, box, out)
        return out

    def read_tensor(self, name: str) -> Array:
        tensor = self.tensors[name]
        return self.read_box(name, Box.whole(tensor.shape)).view(dtypes.numpy_dtype(tensor.dtype))
