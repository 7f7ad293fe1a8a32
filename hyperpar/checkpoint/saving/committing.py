"""The second half of a save: each rank writes its tiles, the ranks compare their replicas, and rank 0 commits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from hyperpar.checkpoint.saving import replicas
from hyperpar.checkpoint.saving.preparing import AgreedSave, PreparedSave
from hyperpar.checkpoint.saving.streams import live_chunks, prepare_reads
from hyperpar.formats.hashing import Checksums, Chunks, hash_tiles
from hyperpar.platform.lifecycle import check_may_commit, slow_work


class Report(msgspec.Struct, frozen=True, array_like=True):
    """What a rank tells the others once its tiles are durable."""

    for_writer: bytes
    replica_digests: dict[int, int]


class Outcome(NamedTuple):
    """The result of one rank's writing."""

    report: bytes
    """Encoded."""
    checksums: Checksums


@slow_work()
def write_and_commit(prepared: PreparedSave) -> None:
    """Writes straight from the live tensors, and returns once the checkpoint is durable. It is collective."""
    agreed, views = prepared
    plan = agreed.save.plan

    def write() -> Outcome:
        prepare_reads(views, plan)
        replica_checksums = hash_tiles(plan.only_hashed, live_chunks(views, plan.only_hashed))
        return write_tiles(agreed, live_chunks(views, plan.written), replica_checksums)

    with aborting_on_failure(agreed):
        reports = gather_reports(agreed, write)

    def commit_on_rank_0() -> None:
        if agreed.ranks.rank == 0:
            commit(agreed, reports)

    agreed.ranks.together(commit_on_rank_0)


def write_tiles(agreed: AgreedSave, chunks: Chunks, replica_checksums: Checksums) -> Outcome:
    """Writes this rank's share. It uses no collective.

    Args:
        agreed: The save.
        chunks: The bytes of the tiles that this rank writes.
        replica_checksums: The checksums of the tiles that it holds but does not write.
    """
    written = agreed.writer.write(agreed.save, chunks)
    checksums = replica_checksums | written.checksums
    report = Report(written.report, replicas.replica_digests(agreed.save.plan, checksums))
    return Outcome(msgspec.msgpack.encode(report), checksums)


def gather_reports(agreed: AgreedSave, write: Callable[[], Outcome]) -> list[Report]:
    """Every rank's report. It is collective, and raises on all if `write` raises on one, or if replicas differ."""

    def write_and_report() -> tuple[Checksums, bytes]:
        outcome = write()
        return outcome.checksums, outcome.report

    checksums, messages = agreed.ranks.exchange(write_and_report)
    reports = decode_reports(messages)
    disputed = replicas.disputed_sets(report.replica_digests for report in reports)
    if disputed:
        raise replicas.name_disputed(agreed.ranks, disputed, agreed.save.plan, checksums)
    return reports


def commit(agreed: AgreedSave, reports: Sequence[Report]) -> None:
    """Rank 0 calls this alone."""
    check_may_commit()
    agreed.writer.commit(agreed.save, [report.for_writer for report in reports])
    agreed.after_commit()


def decode_reports(messages: Iterable[bytes]) -> list[Report]:
    return [msgspec.msgpack.decode(message, type=Report) for message in messages]


@contextmanager
def aborting_on_failure(agreed: AgreedSave) -> Iterator[None]:
    """Only rank 0 can know that no commit has been tried, so only it removes files."""
    try:
        yield
    except BaseException:
        if agreed.ranks.rank == 0:
            agreed.writer.abort(agreed.save)
        raise
