"""How the ranks of a background save hear from each other without a collective: through the storage."""

from collections.abc import Callable
from contextlib import suppress

from hyperpar.checkpoint.format.manifest import read_manifest
from hyperpar.checkpoint.saving import agreement, directory
from hyperpar.checkpoint.saving.save import Report, Save, decode_reports
from hyperpar.errors import HyperparError, StorageError, name_ranks

_WRITTEN, _FAILED = b"+", b"!"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 1.0

Pause = Callable[[float], bool]
"""Waits up to that many seconds; true means give up."""


def post(save: Save, outcome: bytes | Exception) -> bool:
    """Leaves this rank's report or failure for rank 0, if the storage still allows."""
    with suppress(HyperparError):
        save.storage.publish(directory.receipt_name(save.id, save.ranks.rank), _receipt(outcome))
        return True
    return False


def collect(save: Save, own: bytes | Exception, pause: Pause) -> list[Report]:
    """On rank 0: every rank's report, if all have written and their replicas agree."""
    awaited = {directory.receipt_name(save.id, rank): rank for rank in range(1, save.ranks.size)}
    receipts = {0: _receipt(own)}

    def all_arrived() -> bool:
        for name in awaited.keys() & save.storage.names() if awaited else ():
            file = save.storage.open(name)
            receipts[awaited.pop(name)] = bytes(file.read(0, file.size))
        return not awaited

    if not _poll(all_arrived, pause):
        raise StorageError(f"{name_ranks(awaited.values())} did not finish writing")
    for rank, receipt in sorted(receipts.items()):
        if not receipt.startswith(_WRITTEN):
            raise StorageError(f"on rank {rank}: {receipt[1:].decode(errors='replace')}")
    reports = decode_reports(receipts[rank][1:] for rank in range(save.ranks.size))
    if agreement.disputed_sets(report.replica_digests for report in reports):
        raise agreement.disagreement(["a replicated tensor differs between ranks; .result() would have named it"])
    return reports


def await_commit(save: Save, pause: Pause) -> None:
    """On other ranks. Rank 0 removes the receipts once it has committed, or given up."""
    name = directory.receipt_name(save.id, save.ranks.rank)
    decided = _poll(lambda: save.storage.size(name) is None, pause)
    if not (directory.is_committed(save.storage) and read_manifest(save.storage)[0].save_id == save.id):
        raise StorageError("another rank failed; rank 0 has the cause" if decided else "rank 0 did not commit in time")


def _receipt(outcome: bytes | Exception) -> bytes:
    return _WRITTEN + outcome if isinstance(outcome, bytes) else _FAILED + str(outcome).encode(errors="replace")


def _poll(is_ready: Callable[[], bool], pause: Pause) -> bool:
    seconds = _FIRST_PAUSE_SECONDS
    while not is_ready():
        if pause(seconds):
            return False
        seconds = min(seconds * 1.5, _LONGEST_PAUSE_SECONDS)
    return True
