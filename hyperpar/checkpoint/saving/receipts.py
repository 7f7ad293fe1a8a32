"""How the ranks of a background save hear from each other without a collective: through the writer's receipts."""

from collections.abc import Callable, Sequence

from hyperpar.checkpoint.saving import replicas
from hyperpar.checkpoint.saving.committing import Outcome, Report, decode_reports
from hyperpar.checkpoint.saving.preparing import AgreedSave
from hyperpar.errors import HyperparError, StorageError, name_ranks

_WRITTEN = b"+"
_FAILED = b"!"
_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 1.0

Pause = Callable[[float], bool]
"""Waits for up to that many seconds, and returns whether to give up."""


def post(agreed: AgreedSave, outcome: Outcome | Exception) -> bool:
    """Leaves this rank's report or failure for rank 0. Returns False if the storage no longer allows that."""
    try:
        agreed.writer.post_receipt(agreed.save, _receipt(outcome))
    except HyperparError:
        return False
    return True


def collect(agreed: AgreedSave, own: Outcome | Exception, pause: Pause) -> list[bytes]:
    """On rank 0, waits for every rank's receipt.

    Raises:
        StorageError: If `pause` gives up first.
    """
    receipts = {0: _receipt(own)}
    awaited = set(range(1, agreed.ranks.size))

    def have_all_arrived() -> bool:
        if awaited:
            arrived = agreed.writer.read_receipts(agreed.save, awaited)
            receipts.update(arrived)
            awaited.difference_update(arrived)
        return not awaited

    if not _poll(have_all_arrived, pause):
        late_ranks = [agreed.ranks.job_ranks[rank] for rank in sorted(awaited)]
        raise StorageError(f"{name_ranks(late_ranks)} did not finish writing")
    return [receipts[rank] for rank in range(agreed.ranks.size)]


def reports_in(agreed: AgreedSave, receipts: Sequence[bytes]) -> list[Report]:
    """Every rank's report.

    Raises:
        HyperparError: If a rank failed, or if replicas differ.
    """
    for rank, receipt in zip(agreed.ranks.job_ranks, receipts, strict=True):
        if not receipt.startswith(_WRITTEN):
            raise StorageError(f"on rank {rank}: {receipt[1:].decode(errors='replace')}")
    reports = decode_reports(receipt[1:] for receipt in receipts)
    if replicas.disputed_sets(report.replica_digests for report in reports):
        raise replicas.disagreement(["a replicated tensor differs between ranks; .result() would have named it"])
    return reports


def await_decision(agreed: AgreedSave, pause: Pause) -> bool:
    """On other ranks, waits until rank 0 has committed or aborted. Returns False if `pause` gives up first."""
    return _poll(lambda: not agreed.writer.has_receipt(agreed.save), pause)


def _receipt(outcome: Outcome | Exception) -> bytes:
    if isinstance(outcome, Exception):
        return _FAILED + str(outcome).encode(errors="replace")
    return _WRITTEN + outcome.report


def _poll(is_ready: Callable[[], bool], pause: Pause) -> bool:
    seconds = _FIRST_PAUSE_SECONDS
    while not is_ready():
        if pause(seconds):
            return False
        seconds = min(seconds * 1.5, _LONGEST_PAUSE_SECONDS)
    return True
