"""A gather of bytes of any lengths, for frameworks whose all-gather needs equal shapes."""

from collections.abc import Callable

import numpy as np

from hyperpar.dtypes import Array

# Most messages fit into the first round, and then one collective is enough.
_FIRST_ROUND_BYTES = 256
_MAX_RECEIVED_BYTES = 32 << 20
_LENGTH_BYTES = 8


def gather_padded(data: bytes, gather_equal: Callable[[Array], Array]) -> list[bytes]:
    """Implements `Platform.all_gather_bytes` with a gather of vectors of equal length.

    It gathers in rounds. Each round's length is a power of two, so that a framework that compiles sees few shapes. The
    padding is dropped after each round, so that one long message does not cost its length times the world size.

    Args:
        data: This rank's bytes.
        gather_equal: Takes a uint8 vector that is equally long on every rank, and returns an array with one row for
            each rank.

    Returns:
        Every rank's bytes, in rank order.

    Examples:
        >>> def gather_alone(vector):
        ...     return vector.reshape(1, -1)
        >>> gather_padded(b"hello", gather_alone)
        [b'hello']
    """
    # A message begins with the data's length, so after the first round every rank knows how many more rounds follow.
    message = len(data).to_bytes(_LENGTH_BYTES, "little") + data
    message_lengths = []
    received_by_rank = []
    for row in gather_equal(_padded_slice(message, 0, _FIRST_ROUND_BYTES)):
        length = _LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES].tobytes(), "little")
        message_lengths.append(length)
        received_by_rank.append([row[_LENGTH_BYTES:length].tobytes()])

    longest = max(message_lengths)
    sent = _FIRST_ROUND_BYTES
    while sent < longest:
        width = _round_width(longest - sent, rank_count=len(message_lengths))
        rows = gather_equal(_padded_slice(message, sent, width))
        for received, row, length in zip(received_by_rank, rows, message_lengths, strict=True):
            if length > sent:
                received.append(row[: length - sent].tobytes())
        sent += width
    return [b"".join(received) for received in received_by_rank]


def _padded_slice(message: bytes, start: int, width: int) -> Array:
    padded = message[start : start + width].ljust(width, b"\0")
    # Some frameworks refuse read-only memory, so the array is made over a bytearray.
    return np.frombuffer(bytearray(padded), np.uint8)


def _round_width(remaining_bytes: int, rank_count: int) -> int:
    """Returns how many bytes each rank sends in the next round."""
    enough = _next_power_of_two(remaining_bytes)
    affordable = _MAX_RECEIVED_BYTES // _next_power_of_two(rank_count)
    return max(_FIRST_ROUND_BYTES, min(enough, affordable))


def _next_power_of_two(number: int) -> int:
    """Returns the least power of two that is `number` or more."""
    return 1 << (number - 1).bit_length()
