"""What several ranks hold must be the same on all of them. Otherwise, saving one copy would be a coin toss."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.hashing import Checksums
from hyperpar.platform.collectives import Collectives
from hyperpar.reshard.write_plan import WritePlan

_REMEDY = (
    "Wrap state that differs by design in hyperpar.PerRank, or a part of a larger tensor in hyperpar.Sharded; "
    "give a pipeline stage's layers their place in the whole model with rules=. Only if every rank has the whole "
    "of it and any rank's copy will do, as with batch-norm statistics, keep the first with first_replica=[pattern]. "
    "Never do that for a shard, or for a shard's own scale: the other ranks' parts would be lost"
)

ReplicaDigests = Mapping[int, int]
"""For each set of ranks that share tiles, one digest of all those tiles. The set goes by a hash of its members."""


def replica_digests(plan: WritePlan, checksums: Checksums) -> dict[int, int]:
    return {
        _hash(holders): _hash([checksums[tile.name, tile.number] for tile in tiles])
        for holders, tiles in plan.replicated.items()
    }


def disputed_sets(digests_by_rank: Iterable[ReplicaDigests]) -> set[int]:
    """The sets of ranks whose members have different digests."""
    first_digests: dict[int, int] = {}
    disputed = set()
    for digests in digests_by_rank:
        for holders, digest in digests.items():
            if first_digests.setdefault(holders, digest) != digest:
                disputed.add(holders)
    return disputed


def name_disputed(
    ranks: Collectives, disputed: Collection[int], plan: WritePlan, checksums: Checksums
) -> MismatchError:
    """Finds the tensors behind differing digests. It is collective."""
    own = [
        (tile.name, tile.number, _hash(checksums[tile.name, tile.number]))
        for holders, tiles in plan.replicated.items()
        if _hash(holders) in disputed
        for tile in tiles
    ]
    first_copies: dict[tuple[str, int], tuple[int, int]] = {}
    problems: dict[str, str] = {}
    messages = ranks.gather(msgspec.msgpack.encode(own))
    for rank, message in zip(ranks.job_ranks, messages, strict=True):
        for name, number, digest in msgspec.msgpack.decode(message):
            first_rank, first_digest = first_copies.setdefault((name, number), (rank, digest))
            if digest != first_digest:
                problems.setdefault(name, f"{name} differs between ranks {first_rank} and {rank}")
    return disagreement(list(problems.values()))


def disagreement(problems: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"ranks disagree about state that they share, so nothing was saved:{bullet_list(problems)}\n{_REMEDY}"
    )


def _hash(value: object) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode(value))
