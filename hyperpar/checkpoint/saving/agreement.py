"""What several ranks hold must be the same on all of them: otherwise saving one copy would be a coin toss."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from hyperpar.checkpoint.format.data_file import Piece
from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving.census import Ranks
from hyperpar.checkpoint.saving.writer import Checksums
from hyperpar.checkpoint.state.containers import is_vacant
from hyperpar.errors import InvalidValueError, MismatchError, bullet_list, name_ranks
from hyperpar.platform import codec
from hyperpar.platform.collectives import Collectives

Replicated = Mapping[Ranks, Sequence[Piece]]
_SHOWN_VARIANTS = 3
_REMEDY = (
    "Wrap state that differs by design in hyperpar.PerRank, or a part of a larger tensor in hyperpar.Sharded; "
    "give a pipeline stage's layers their place in the whole model with rules=; or, for such things as batch-norm "
    "statistics, accept the first rank's copy with first_replica=[pattern]"
)


class Values(msgspec.Struct):
    values: dict[str, Any]
    origins: dict[str, Origin]


def encode_values(values: Mapping[str, Any], origins: dict[str, Origin]) -> bytes:
    encoded = {}
    for name, value in values.items():
        try:
            encoded[name] = codec.encode(value)
        except InvalidValueError as error:
            raise InvalidValueError(f"{name}: {error}") from None
    return msgspec.json.encode(Values(encoded, origins))


def merge_values(by_rank: Sequence[bytes], tensor_names: Iterable[str], excused: NameFilter) -> Values:
    ranks_by_message: dict[bytes, list[int]] = {}
    for rank, message in enumerate(by_rank):
        ranks_by_message.setdefault(message, []).append(rank)
    merged = Values({}, {})
    variants: dict[str, dict[bytes, list[int]]] = {}
    for message, ranks in ranks_by_message.items():
        own = msgspec.json.decode(message, type=Values)
        merged.origins = own.origins | merged.origins
        for name, value in own.values.items():
            merged.values.setdefault(name, value)
            variants.setdefault(name, {}).setdefault(msgspec.json.encode(value), []).extend(ranks)
    if len(ranks_by_message) == 1:
        return merged
    tensors = set(tensor_names)
    # A rank may leave vacant a place that other ranks fill.
    filled = tensors | {name[:at] for name in (*tensors, *variants) for at, char in enumerate(name) if char == "."}
    problems = []
    for name, found in variants.items():
        if (name in filled or not name) and all(is_vacant(codec.loads(text)) for text in found):
            del merged.values[name]
        elif name in tensors:
            problems.append(f"{name} is a tensor on some ranks and a plain value on others")
        elif len(found) > 1 and not excused(name):
            shown = [f"{codec.loads(text)!r:.40} on {name_ranks(ranks)}" for text, ranks in found.items()]
            problems.append(f"{name} is {', '.join(shown[:_SHOWN_VARIANTS])}")
    if problems:
        raise disagreement(problems)
    return merged


def replica_digests(replicated: Replicated, checksums: Checksums) -> dict[int, int]:
    """One digest for each set of ranks that this one shares pieces with."""
    return {_hash(ranks): _hash([checksums[piece.key] for piece in pieces]) for ranks, pieces in replicated.items()}


def disputed_sets(digests_by_rank: Iterable[Mapping[int, int]]) -> set[int]:
    first: dict[int, int] = {}
    return {
        key for digests in digests_by_rank for key, value in digests.items() if first.setdefault(key, value) != value
    }


def name_disputed(ranks: Collectives, disputed: set[int], replicated: Replicated, checksums: Checksums) -> Exception:
    """Finds the tensors behind differing digests."""
    own = [
        (piece.name, piece.key, _hash(checksums[piece.key]))
        for holders, pieces in replicated.items()
        if _hash(holders) in disputed
        for piece in pieces
    ]
    first: dict[int, tuple[int, int]] = {}
    problems: dict[str, str] = {}
    for rank, report in enumerate(ranks.gather(msgspec.msgpack.encode(own))):
        for name, key, value in msgspec.msgpack.decode(report):
            first_rank, first_value = first.setdefault(key, (rank, value))
            if value != first_value:
                problems.setdefault(name, f"{name} differs between ranks {first_rank} and {rank}")
    return disagreement(list(problems.values()))


def disagreement(problems: list[str]) -> MismatchError:
    return MismatchError(
        f"ranks disagree about state that they share, so nothing was saved:{bullet_list(problems)}\n{_REMEDY}"
    )


def _hash(value: object) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode(value))
