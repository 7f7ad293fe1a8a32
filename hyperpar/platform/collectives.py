"""Agreement between ranks, built on the byte gather: a failure on one rank is raised on all."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import msgspec
import xxhash

from hyperpar import errors
from hyperpar.errors import HyperparError, PlatformError, bullet_list, name_ranks
from hyperpar.platform.launchers import detect_launch

if TYPE_CHECKING:
    from hyperpar.platform.protocol import Group, Platform

T = TypeVar("T")
_OK, _FAILED = b"+", b"!"
_MAX_MESSAGE_CHARS = 16_000
_MAX_DISTINCT_FAILURES = 5


class Collectives:
    """Every rank of the job, or of `group`, makes the same calls in the same order, on its main thread."""

    def __init__(self, platform: "Platform", group: "Group | None" = None) -> None:
        self.platform, self.group = platform, group
        self.rank, self.size = platform.get_rank(group), platform.get_world_size(group)
        if self.size > 1 and platform.membership() is None:
            raise PlatformError(
                f"the launcher ({detect_launch().launcher}) made this process rank {self.rank} of {self.size}, but it "
                'has not joined the job; call hyperpar.init("torch"), or your framework\'s name, first'
            )

    @classmethod
    def alone(cls, platform: "Platform") -> "Collectives":
        """Makes collectives of this process only, whatever job it is part of."""
        collectives = cls.__new__(cls)
        collectives.platform = platform
        collectives.group = None
        collectives.rank = 0
        collectives.size = 1
        return collectives

    def gather(self, data: bytes) -> list[bytes]:
        return [data] if self.size == 1 else self.platform.all_gather_bytes(data, self.group)

    def gather_from(self, produce: Callable[[], bytes]) -> list[bytes]:
        """Gathers what `produce` returns. If it raises anywhere, this raises everywhere."""
        return self.exchange(lambda: (None, produce()))[1]

    def together(self, work: Callable[[], T]) -> T:
        """Returns this rank's result once `work` has succeeded on every rank."""
        return self.exchange(lambda: (work(), b""))[0]

    def exchange(self, work: Callable[[], tuple[T, bytes]]) -> tuple[T, list[bytes]]:
        """`work` returns something to keep and something to gather."""
        if self.size == 1:
            kept, message = work()
            return kept, [message]
        try:
            kept, message = work()
        except Exception as error:
            merged = _merge_failures(self.gather(_FAILED + _describe(error)))
            if isinstance(error, HyperparError):
                raise merged from error
            raise
        replies = self.gather(_OK + message)
        if any(reply[:1] == _FAILED for reply in replies):
            raise _merge_failures(replies)
        return kept, [reply[1:] for reply in replies]

    def share(self, data: bytes, digests: list[bytes]) -> list[bytes]:
        """Every rank's `data`, given every rank's `digest(data)`.

        Ranks with equal data each send a different slice of it, so the traffic does not grow with their number.
        """
        if len(set(digests)) == 1:
            return [data] * self.size
        twins = [rank for rank, other in enumerate(digests) if other == digests[self.rank]]
        step = -(-len(data) // len(twins))
        start = twins.index(self.rank) * step
        slices: dict[bytes, list[bytes]] = {}
        for key, part in zip(digests, self.gather(data[start : start + step]), strict=True):
            slices.setdefault(key, []).append(part)
        whole = {key: b"".join(parts) for key, parts in slices.items()}
        return [whole[key] for key in digests]


def digest(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def _describe(error: Exception) -> bytes:
    ours = isinstance(error, HyperparError)
    text = (str(error) if ours else f"{type(error).__name__}: {error}")[:_MAX_MESSAGE_CHARS]
    kind = type(error).__name__ if ours else HyperparError.__name__
    return msgspec.msgpack.encode((kind, text.encode(errors="backslashreplace").decode()))


def _merge_failures(replies: list[bytes]) -> Exception:
    ranks_by_failure: dict[tuple[str, str], list[int]] = {}
    for rank, reply in enumerate(replies):
        if reply[:1] == _FAILED:
            ranks_by_failure.setdefault(msgspec.msgpack.decode(reply[1:], type=tuple[str, str]), []).append(rank)
    (kind, text), ranks = next(iter(ranks_by_failure.items()))
    error_type: type[Exception] = getattr(errors, kind, HyperparError)
    if len(ranks) == len(replies):
        return error_type(text)
    lines = [f"on {name_ranks(ranks)}: {text}" for (_, text), ranks in ranks_by_failure.items()]
    if len(lines) == 1:
        return error_type(lines[0])
    indented = [line.replace("\n", "\n    ") for line in lines]
    return error_type("several ranks failed:" + bullet_list(indented, _MAX_DISTINCT_FAILURES))
