"""`Source`, an earlier form of the reader interface that plugins may still use, and adapters in both directions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.reader import Part, Reader
from hyperpar.layout import Box
from hyperpar.metadata import Metadata, Origin, StoredTensor
from hyperpar.platform import Parts

_ATTRIBUTES = (
    "location", "format", "tensors", "ties", "values", "origins", "per_rank", "details", "step", "fingerprint",
    "unchecked", "unread", "keeps_vacancies",
)  # fmt: skip


class Source(ABC):
    """A checkpoint's metadata and its reader in one object. New formats should use `Metadata` and `Reader`.

    Each attribute means what the field of `Metadata` with its name does. They are read once, when the source is opened.
    """

    location: str
    format: str
    tensors: Mapping[str, StoredTensor]
    ties: Mapping[str, str] = MappingProxyType({})
    values: Mapping[str, Any] = MappingProxyType({})
    origins: Mapping[str, Origin] = MappingProxyType({})
    per_rank: Mapping[str, Sequence[int]] = MappingProxyType({})
    details: Mapping[str, str | int] = MappingProxyType({})
    step: int | None = None
    fingerprint: str = ""
    unchecked: str | None = None
    unread: Sequence[str] = ()
    keeps_vacancies = False

    @abstractmethod
    def read_into(self, name: str, box: Box, out: Array) -> None:
        """Reads one box of a tensor.

        Args:
            name: The tensor.
            box: The box, which is not empty.
            out: The array to fill. It has the box's size, any strides, and an opaque dtype of the right width.
        """

    @abstractmethod
    def parts(self, name: str) -> Iterable[Part]:
        """Says how a tensor is stored.

        Args:
            name: The tensor.

        Returns:
            Its tiles.
        """

    @abstractmethod
    def find_damage(self) -> Iterator[str]:
        """Reads everything.

        Returns:
            A sentence on each fault.
        """

    def read_together(self, name: str, parts: Parts) -> None:
        """Reads several boxes of a tensor.

        Args:
            name: The tensor.
            parts: Pairs of a box and an array, as for `read_into`.
        """
        for box, out in parts:
            self.read_into(name, box, out)

    def merged(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> "Source":
        """Joins the ranks' parts into whole tensors, if the format holds such parts.

        Args:
            rules: The user's rules, of which the `Merge` rules say how.
            ignore: Says which names need not be joined.

        Returns:
            A source of whole tensors. For most formats that is this one.
        """
        return self

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:  # noqa: B027
        """Checks quickly that the files are there.

        Args:
            rank: This rank, which need check only its share of the files.
            world_size: The number of ranks that share the work.

        Raises:
            DamagedError: If a file is missing, or has the wrong size.
        """

    def prepare(self, wanted: Iterable[tuple[str, Box]]) -> None:  # noqa: B027
        """Announces the reads to come.

        Args:
            wanted: Each tensor's name and box, in the order in which they will be read.
        """

    def held_whole_by_all(self, name: str) -> bool:
        """Says whether a tensor was unsharded when it was saved.

        Args:
            name: The tensor.

        Returns:
            Whether every rank that saved held all of it.
        """
        return True

    def read_box(self, name: str, box: Box) -> Array:
        """Reads one box of a tensor.

        Args:
            name: The tensor.
            box: The box.

        Returns:
            A new array, of an opaque dtype.
        """
        out = np.empty(box.size, dtypes.raw_dtype(self.tensors[name].dtype))
        if out.size:
            self.read_into(name, box, out)
        return out

    def read_tensor(self, name: str) -> Array:
        """Reads a whole tensor.

        Args:
            name: The tensor.

        Returns:
            A new array, of the tensor's own dtype.
        """
        tensor = self.tensors[name]
        return self.read_box(name, Box.whole(tensor.shape)).view(dtypes.numpy_dtype(tensor.dtype))


def as_reader(opened: Reader | Source) -> Reader:
    if isinstance(opened, Reader):
        return opened
    return opened.reader if isinstance(opened, _ReaderAsSource) else _SourceAsReader(opened)


def as_source(reader: Reader) -> Source:
    return _ReaderAsSource(reader)


class _SourceAsReader(Reader):
    def __init__(self, source: Source) -> None:
        self._source = source
        self.metadata = Metadata(
            **{attribute: getattr(source, attribute) for attribute in _ATTRIBUTES},
            sharded=frozenset(name for name in source.tensors if not source.held_whole_by_all(name)),
            # A source has no way to say whose names it uses for optimizers.
            optimizer_conventions=ALL_CONVENTIONS,
        )

    def read(self, name: str, parts: Parts) -> None:
        self._source.read_together(name, parts)

    def tiles(self, name: str) -> Iterable[Part]:
        return self._source.parts(name)

    def find_damage(self) -> Iterator[str]:
        return self._source.find_damage()

    def prefetch(self, wanted: Iterable[tuple[str, Box]]) -> None:
        self._source.prepare(wanted)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        self._source.check_files(rank, world_size)

    def joined(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Reader:
        merged = self._source.merged(rules, ignore)
        return self if merged is self._source else as_reader(merged)


class _ReaderAsSource(Source):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        for attribute in _ATTRIBUTES:
            setattr(self, attribute, getattr(reader.metadata, attribute))

    def read_into(self, name: str, box: Box, out: Array) -> None:
        self.reader.read(name, [(box, out)])

    def read_together(self, name: str, parts: Parts) -> None:
        self.reader.read(name, parts)

    def parts(self, name: str) -> Iterable[Part]:
        return self.reader.tiles(name)

    def find_damage(self) -> Iterator[str]:
        return self.reader.find_damage()

    def prepare(self, wanted: Iterable[tuple[str, Box]]) -> None:
        self.reader.prefetch(wanted)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        self.reader.check_files(rank, world_size)

    def merged(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Source:
        joined = self.reader.joined(rules, ignore)
        return self if joined is self.reader else as_source(joined)

    def held_whole_by_all(self, name: str) -> bool:
        return name not in self.reader.metadata.sharded
