"""Finds whose copy of a parameter's slots counts, for optimizers in which one rank updates each parameter.

The other ranks have no slots for it, or after a resume, slots that have stayed as they were loaded. They give way.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from hyperpar.platform.collectives import Collectives, digest
from hyperpar.state.leaves import Leaves
from hyperpar.state.optimizers.sites import Standing

_ABSENT = -1


def standings_digest(leaves: Leaves) -> bytes:
    return digest(_encoded_standings(leaves)) if leaves.standings else b""


def without_outranked(ranks: Collectives, leaves: Leaves, digests: Sequence[bytes]) -> Leaves:
    """Drops the leaves of which another rank has a better copy. It is collective.

    Args:
        ranks: The ranks that save.
        leaves: This rank's, under their stored names.
        digests: Every rank's `standings_digest`.
    """
    if len(set(digests)) == 1:  # every rank stands as the others do
        return leaves
    messages = dict.fromkeys(ranks.share(_encoded_standings(leaves), list(digests)))
    doubted = list(dict.fromkeys(name for message in messages for name in msgspec.msgpack.decode(message)))

    own = np.array([_standing(leaves, name) for name in doubted], np.int8)
    best = np.maximum.reduce([np.frombuffer(message, np.int8) for message in set(ranks.gather(own.tobytes()))])
    outranked = {doubted[index] for index in np.flatnonzero(own < best)}
    return replace(
        leaves,
        tensors={name: view for name, view in leaves.tensors.items() if name not in outranked},
        values={name: value for name, value in leaves.values.items() if name not in outranked},
    )


def _encoded_standings(leaves: Leaves) -> bytes:
    return msgspec.msgpack.encode(leaves.standings)


def _standing(leaves: Leaves, name: str) -> int:
    if name not in leaves.tensors and name not in leaves.values:
        return _ABSENT
    return leaves.standings.get(name, Standing.CURRENT)
