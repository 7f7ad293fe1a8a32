"""A save that writes and commits while training goes on. Its thread uses no collective."""

import threading
import time

from hyperpar.checkpoint.saving import directory, receipts
from hyperpar.checkpoint.saving.save import Save
from hyperpar.checkpoint.saving.snapshot import Staging, is_free_to_keep, take_snapshot
from hyperpar.checkpoint.saving.streams import live_chunks
from hyperpar.checkpoint.saving.writer import Chunks, hash_pieces
from hyperpar.errors import StorageError

_PATIENCE_SECONDS, _PATIENCE_AFTER_CRASH_SECONDS = 300.0, 10.0
_SLOWEST_RANK_FACTOR = 3


class BackgroundSave:
    """Creating one is collective, and takes the snapshot."""

    def __init__(self, save: Save, staging: Staging) -> None:
        self._save, self.location = save, save.storage.location
        self._written, self._stop_polling = threading.Event(), threading.Event()
        self._report: bytes | Exception = StorageError("the background thread ended before it had written")
        self._posted = self._commit_tried = False
        self._refusal: Exception | None = None
        self._commit_failure: Exception | None = None
        self._write_seconds = 0.0
        with save.abandoning_on_failure():
            self._snapshots = save.ranks.together(lambda: self._snapshot(staging))
        self._thread = threading.Thread(target=self._run, name="hyperpar-save", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        """Whether this rank's thread has nothing left to do."""
        return not self._thread.is_alive()

    def finish(self) -> None:
        """Collective while the job is up. Commits if the thread has not, and raises any rank's failure on all."""
        ranks = self._save.ranks
        if ranks.size > 1 and ranks.platform.membership() != (ranks.rank, ranks.size):
            self.finish_alone(crashed=False)
            return
        self._written.wait()
        try:
            reports = self._save.gather_reports(self._own_report)
        except Exception:
            self._stop()
            self._abandon()
            raise
        self._stop()

        def conclude() -> None:
            if self._commit_failure is not None:
                raise self._commit_failure
            if ranks.rank == 0 and not self._commit_tried:
                self._commit_tried = True
                self._save.commit(reports)

        ranks.together(conclude)

    def finish_alone(self, *, crashed: bool) -> None:
        """For when the other ranks may be gone. A crashed rank must not keep its launcher from restarting the job."""
        self._written.wait()
        patience = _PATIENCE_AFTER_CRASH_SECONDS if crashed else _PATIENCE_SECONDS
        deadline = time.monotonic() + patience + _SLOWEST_RANK_FACTOR * self._write_seconds
        if self._save.ranks.rank == 0:
            self._thread.join(deadline - time.monotonic())
            self._stop()
            self._abandon()
            self._own_report()
            if failure := self._commit_failure or self._refusal:
                raise failure
            return
        self._own_report()
        if not self._posted:
            raise StorageError(f"cannot tell rank 0 that this rank has finished: {self.location} is not writable")

        def pause(seconds: float) -> bool:
            time.sleep(seconds)
            return time.monotonic() > deadline

        if not crashed:
            receipts.await_commit(self._save, pause)

    def _snapshot(self, staging: Staging) -> list[Chunks]:
        """Replicas that others write are hashed now, which is cheaper than copying them, unless they can be kept."""
        save, views = self._save, self._save.views
        save.prepare_reads()
        self._kept_replicas = [piece for piece in save.plan.unwritten if is_free_to_keep(views[piece.name])]
        changing = [piece for piece in save.plan.unwritten if not is_free_to_keep(views[piece.name])]
        save.checksums = hash_pieces(changing, live_chunks(views, changing))
        save.views = {}  # the tensors may be freed from here on
        kept = take_snapshot(views, self._kept_replicas, Staging())
        return [kept, take_snapshot(views, save.plan.file.pieces, staging)]

    def _run(self) -> None:
        save, started = self._save, time.monotonic()
        try:
            save.checksums |= hash_pieces(self._kept_replicas, self._snapshots.pop(0))
            self._report = save.write(self._snapshots.pop())
        except Exception as error:
            self._report = error
        finally:
            self._snapshots.clear()
            self._posted = save.ranks.rank > 0 and receipts.post(save, self._report)
            self._write_seconds = time.monotonic() - started
            self._written.set()
        if save.ranks.rank == 0:
            self._commit_when_all_have_written()

    def _commit_when_all_have_written(self) -> None:
        """After its own failure too, rank 0 waits for the others, so that it can then remove all their files."""
        try:
            reports = receipts.collect(self._save, self._report, self._stop_polling.wait)
        except Exception as error:
            self._refusal = error
            return
        self._commit_tried = True
        try:
            self._save.commit(reports)
        except Exception as error:
            self._commit_failure = error

    def _own_report(self) -> bytes:
        if isinstance(self._report, Exception):
            raise self._report
        return self._report

    def _stop(self) -> None:
        self._stop_polling.set()
        self._thread.join()

    def _abandon(self) -> None:
        if self._save.ranks.rank == 0 and not self._commit_tried:
            directory.abandon(self._save.storage, self._save.id)
