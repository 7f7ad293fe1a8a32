"""A gather of bytes of any lengths, for frameworks whose all-gather needs equal shapes."""

from collections.abc import Callable

import numpy as np

from hyperpar.dtypes import Array

_FIRST_ROUND_BYTES = 256  # most messages fit, and then one collective is enough
_MAX_RECEIVED_BYTES = 32 << 20
_LENGTH_BYTES = 8


def gather_padded(data: bytes, gather_equal: Callable[[Array], Array]) -> list[bytes]:
    """`gather_equal` takes a uint8 vector, as long on every rank, and returns one row per rank.

    Lengths are powers of two, so that a compiling framework sees few shapes, and padding is dropped round by round,
    so that one long message does not cost its length times the world size in memory.
    """
    message = len(data).to_bytes(_LENGTH_BYTES, "little") + data

    def exchange(start: int, width: int) -> Array:
        return gather_equal(np.frombuffer(bytearray(message[start : start + width].ljust(width, b"\0")), np.uint8))

    rows = exchange(0, _FIRST_ROUND_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES].tobytes(), "little") for row in rows]
    parts = [[row[_LENGTH_BYTES:end].tobytes()] for row, end in zip(rows, ends, strict=True)]
    widest = max(_FIRST_ROUND_BYTES, _MAX_RECEIVED_BYTES >> (len(ends) - 1).bit_length())
    sent, longest = _FIRST_ROUND_BYTES, max(ends)
    while sent < longest:
        width = min(widest, max(_FIRST_ROUND_BYTES, 1 << (longest - sent - 1).bit_length()))
        for received, row, end in zip(parts, exchange(sent, width), ends, strict=True):
            if end > sent:
                received.append(row[: end - sent].tobytes())
        sent += width
    return [b"".join(received) for received in parts]
