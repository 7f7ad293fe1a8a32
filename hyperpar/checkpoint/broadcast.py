"""Lets rank 0 look at a run on behalf of all the ranks, so that they see the same and the storage is asked once."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from hyperpar.platform.collectives import Collectives

Value = TypeVar("Value")


def from_rank_0(ranks: Collectives, work: Callable[[], Value], kind: type[Value]) -> Value:
    """Has rank 0 alone do something, and gives every rank its result or its error. It is collective."""
    messages = ranks.gather_from(lambda: msgspec.msgpack.encode(work()) if ranks.rank == 0 else b"")
    return msgspec.msgpack.decode(messages[0], type=kind)
