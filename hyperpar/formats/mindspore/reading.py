"""Reads a `.ckpt`."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from math import prod

from hyperpar import dtypes
from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.crcs import Crc
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.index import INDEX_KEY
from hyperpar.formats.mindspore.protobuf import (
    CRC_BYTES,
    CRC_MARK,
    MAX_TEXT_BYTES,
    PACKED_INT4,
    Value,
    ValueParser,
    starts_with_value,
)
from hyperpar.formats.optimizers import ALL_CONVENTIONS
from hyperpar.formats.single_pass import current_pass, read_ahead, read_once
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.storage import RangeReader

_ENCRYPTED = tuple(bytes([mode]) + b"\x5e\x3a\x7f" for mode in (0xD8, 0xD9, 0xDA))
_UNCHECKED = "it was saved without crc_check, so a changed value, or a cut between tensors, would not be noticed"

OpenFile = Callable[[], RangeReader]


def open_ckpt_file(files: Files, name: str) -> TiledReader | None:
    head = files.head(name, 16)
    file = files.open(name)
    if head.startswith(_ENCRYPTED):
        raise UnsupportedFormatError(
            f"{file.path} is an encrypted MindSpore checkpoint; load it there with its dec_key, and save it without one"
        )
    if not starts_with_value(head):
        return None

    open_file = partial(files.open, name)
    end, check = _find_crc(open_file)
    table = TileTable(file.path)
    parser = ValueParser(file, end)
    for tag, same_tag in groupby(parser.values(), lambda value: value.tag):
        values = list(same_tag)
        if values[0].type_name == "str":
            table.values[tag] = _text(file, values[0], check)
        else:
            table.add_array(tag, _array(open_file, values, check), name)
    if parser.index is not None:
        table.annotations[INDEX_KEY] = read_once(file, *parser.index, check).decode(errors="replace")
    unchecked = _UNCHECKED if check is None else None
    return TiledReader(table, format="mindspore", optimizer_conventions=ALL_CONVENTIONS, unchecked=unchecked)


def _find_crc(open_file: OpenFile) -> tuple[int, Crc | None]:
    """Where the Values end, and the check of their CRC if the file has one."""
    file = open_file()
    end = file.size - len(CRC_MARK) - CRC_BYTES
    trailer = read_ahead(file, end, file.size - end) if end > 0 else b""
    if not trailer.startswith(CRC_MARK):
        return file.size, None
    return end, Crc(open_file, 0, end, int.from_bytes(trailer[-CRC_BYTES:], "big"))


def _text(file: RangeReader, value: Value, check: Crc | None) -> str:
    data = read_once(file, value.offset, min(value.length, MAX_TEXT_BYTES), check)
    return data.decode("utf-32-le", "replace").rstrip("\0")


def _array(open_file: OpenFile, values: Sequence[Value], check: Crc | None) -> FileArray:
    first = values[0]
    dtype = "qint4x2" if first.type_name == PACKED_INT4 else dtypes.canonical(first.type_name)
    nbytes = sum(value.length for value in values)
    is_old_scalar = first.dims == (0,) and nbytes > 0  # older releases of MindSpore wrote a scalar with this shape
    shape = () if is_old_scalar else first.dims
    if nbytes != prod(shape) * dtypes.itemsize(dtype):
        path = open_file().path
        raise DamagedError(f"{path} is truncated or damaged: {first.tag!r} has {nbytes} bytes for {list(shape)}")
    if len(values) == 1:
        return FileArray(open_file, first.offset, shape, dtype, check=check)
    return FileArray(partial(_JoinedContents, open_file, values, check), 0, shape, dtype)


class _JoinedContents(RangeReader):
    """The contents of a tensor's Values, as one file."""

    def __init__(self, open_file: OpenFile, values: Sequence[Value], check: Crc | None) -> None:
        with current_pass() as reads:  # the array's read, which opens this, is in one
            self._file = reads.file(open_file(), check)
        self._values = values
        self._starts = [0, *accumulate(value.length for value in values)]
        self.path = self._file.path
        self.size = self._starts[-1]
        self.remote = self._file.remote

    def __eq__(self, other: object) -> bool:
        """It is opened anew for each read, and what one read has kept is for the next."""
        return isinstance(other, _JoinedContents) and self._values is other._values

    def __hash__(self) -> int:
        return id(self._values)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            number = bisect_right(self._starts, offset) - 1
            count = min(len(buffer), self._starts[number + 1] - offset)
            self._file.read_into(self._values[number].offset + offset - self._starts[number], buffer[:count])
            offset += count
            buffer = buffer[count:]
