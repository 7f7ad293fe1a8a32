"""Lets the ranks check a CRC together, when each has read a different part of what it covers.

One CRC may cover a whole file of another tool's. Alone, every rank of a load would have to read all of that.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

import msgspec

from hyperpar.formats.crcs import Crc, Piece
from hyperpar.formats.single_pass import SinglePass, current_pass
from hyperpar.platform.collectives import Collectives

Result = TypeVar("Result")

_Offer = dict[str, msgspec.Raw]
"""One rank's pieces of each CRC. Only the ranks that need them decode them."""


def read_and_check(ranks: Collectives, read: Callable[[], Result]) -> Result:
    """Runs `read`, and completes the CRCs of all that it has read. It is collective."""
    shared: dict[str, Crc] = {}
    with current_pass() as reads:

        def read_and_offer() -> tuple[Result, bytes]:
            result = read()
            if ranks.size > 1:
                shared.update({_key(crc): crc for crc in reads.owed() if crc.pieces_to_share()})
            if shared:
                return result, msgspec.msgpack.encode({key: crc.pieces_to_share() for key, crc in shared.items()})
            reads.settle()
            return result, b""

        result, messages = ranks.exchange(read_and_offer)
        if any(messages):
            ranks.together(lambda: _settle_share(reads, shared, messages, ranks.rank))
    return result


def _settle_share(reads: SinglePass, shared: Mapping[str, Crc], messages: Sequence[bytes], rank: int) -> None:
    """One of the ranks that have pieces of a CRC completes it, and reads whatever none of them has."""
    offers = [msgspec.msgpack.decode(message, type=_Offer) if message else {} for message in messages]
    for key, crc in shared.items():
        holders = [holder for holder, offer in enumerate(offers) if key in offer]
        pieces = _distinct_pieces(offers[holder][key] for holder in holders)
        # A piece that overlaps another cannot be used, and nothing would vouch for its bytes. So each rank reads all.
        if any(left.stop > right.start for left, right in pairwise(pieces)):
            continue
        completer = holders[crc.expected % len(holders)]  # any choice will do that spreads the work
        if completer == rank:
            for piece in pieces:
                crc.add_piece(piece)
        else:
            reads.leave_to_others(crc)
    reads.settle()


def _distinct_pieces(encoded: Iterable[msgspec.Raw]) -> list[Piece]:
    """Replicas have read the same bytes, and so give the same pieces."""
    return sorted({piece for own in encoded for piece in msgspec.msgpack.decode(own, type=list[Piece])})


def _key(crc: Crc) -> str:
    """Mount points may differ between machines, so only the file's own name is a part of it."""
    return f"{crc.open_file().path.rpartition('/')[2]} {crc.start} {crc.stop} {crc.expected}"
