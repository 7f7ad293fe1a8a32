"""The loop of one node's supervisor."""

import os
import signal
import socket
import time
from contextlib import suppress

import msgspec

from hyperpar.platform.addresses import free_ports
from hyperpar.platform.registry import backend_named
from hyperpar.restart.causes import Cause
from hyperpar.restart.supervisor.attempt import Attempt
from hyperpar.restart.supervisor.job import Job, Node
from hyperpar.restart.supervisor.liveness import Liveness
from hyperpar.restart.supervisor.options import Options
from hyperpar.restart.supervisor.records import Records
from hyperpar.restart.supervisor.spawner import Spawner
from hyperpar.restart.supervisor.stores import LocalStore, RedisStore, Unreachable

_TICK_SECONDS = 0.05
_SHARING_SECONDS = 0.2
_FAULTS_TO_RETIRE = 2
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Supervisor:
    def __init__(self, options: Options) -> None:
        self._options, self._id = options, f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}"
        self._backend = backend_named(options.platform) if options.platform else None
        self._store = RedisStore(options.rendezvous, options.job_id) if options.rendezvous else LocalStore()
        self._address = options.address or self._store.own_address()
        self._records = Records(options.log_dir, self._id if options.rendezvous else None)
        self._liveness, self._slots = Liveness(options.node_timeout), list(range(options.workers[1]))
        self._job = Job()
        self._attempt: Attempt | None = None
        self._unreported: tuple[int, Cause] | None = None
        self._blamed: list[int | None] = []
        self._signal: int | None = None
        self._deadline: float | None = None
        """When workers that have been asked to stop, or have finished, are killed."""
        self._has_joined = self._is_spare = False
        self._shown = 0
        self._shared_at = self._reached_at = self._waiting_since = time.monotonic()
        self._down_since: float | None = None
        self._lost_seconds = self._restarted_at = 0.0

    def run(self) -> int:
        """Returns the exit status."""
        for number in _FORWARDED:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        self._spawner = self._new_spawner()
        try:
            while (status := self._tick()) is None:
                self._spawner.wait(_TICK_SECONDS)
        finally:
            self._end_attempt()
            self._spawner.close()
            self._leave()
        self._summarise(status)
        return status

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal is not None:
            self._deadline = 0.0  # asked twice
        self._signal = number

    def _new_spawner(self) -> Spawner:
        threads = {"OMP_NUM_THREADS": "1"} if self._options.workers[1] > 1 else {}
        return Spawner(self._options, threads | dict(os.environ))

    def _tick(self) -> int | None:
        if self._attempt is not None:
            self._watch(self._attempt)
        self._records.echo()
        if self._signal is not None and self._attempt is None:
            return 128 + self._signal
        if self._spawner.is_dead and self._attempt is None:
            self._spawner.close()
            self._spawner = self._new_spawner()
        if self._attempt is None or self._attempt.has_finished or time.monotonic() - self._shared_at > _SHARING_SECONDS:
            try:
                self._share()
            except Unreachable as error:
                return self._endure(error)
        return self._follow(self._job) if self._has_joined else None

    def _watch(self, attempt: Attempt) -> None:
        now = time.monotonic()
        if self._down_since is not None and (attempt.is_training or attempt.has_finished):
            self._lost_seconds += (now if attempt.is_training else self._restarted_at) - self._down_since
            self._down_since = None
        is_stopping = self._signal is not None or self._job.phase == "draining"
        if self._deadline is None and (is_stopping or attempt.has_finished):
            self._deadline = now + self._options.grace
            if not attempt.has_finished:
                self._records.event("stopping", f"asking the workers to stop within {self._options.grace:g} s")
                attempt.stop(signal.SIGINT if self._signal == signal.SIGINT else signal.SIGTERM)
        is_late = self._deadline is not None and now > self._deadline
        if is_stopping and not attempt.has_finished:
            if attempt.is_over or is_late:
                self._show_mishaps(attempt)
                self._fail(attempt, Cause(time.time(), f"node {self._id} was told to stop", is_preemption=True))
        elif self._signal is not None and (attempt.is_over or is_late):
            self._end_attempt()
        elif not attempt.has_finished and (cause := attempt.fault()) is not None:
            self._fail(attempt, cause)

    def _show_mishaps(self, attempt: Attempt) -> None:
        for mishap in attempt.mishaps():
            self._records.event("teardown_failed", mishap)

    def _fail(self, attempt: Attempt, cause: Cause) -> None:
        self._unreported = attempt.generation, cause
        slot = None if cause.is_preemption or cause.is_symptom else attempt.slot_of(cause.rank)
        self._blamed.append(slot)
        is_repeated = self._blamed[-_FAULTS_TO_RETIRE:] == [slot] * _FAULTS_TO_RETIRE
        fewest = max(self._options.workers[0], self._options.divisor / self._options.nodes[1])
        if slot is not None and is_repeated and len(self._slots) - 1 >= fewest:
            self._slots.remove(slot)
            self._records.event("slot_retired", f"worker slot {slot} failed twice in a row, and is given up", slot=slot)
        self._end_attempt(cause)

    def _end_attempt(self, cause: Cause | None = None) -> None:
        if self._attempt is not None:
            self._down_since = self._down_since or self._attempt.last_progress or time.monotonic()
            self._attempt.end(cause)
            self._attempt, self._deadline, self._waiting_since = None, None, time.monotonic()

    def _share(self) -> None:
        beats, attempt, options = self._store.beat(self._id), self._attempt, self._options
        expected = [*self._job.waiting, *(member.id for member in self._job.members)] if not self._job.is_over else []
        lost = self._liveness.lost(beats, expected) - {self._id}
        alive = beats.keys() - lost
        has_waited = time.monotonic() - self._waiting_since > options.node_timeout

        def change(job: Job) -> None:
            if not self._has_joined and (job.is_over or _is_abandoned(job, lost)):
                if job.is_over and any(job.has_member(node) or node in job.waiting for node in alive):
                    return  # an earlier job of this name is still leaving
                _reset(job)
            if self._unreported is not None:
                job.report(*self._unreported)
            job.lose(lost)
            if attempt is not None and attempt.has_finished:
                job.finish(attempt.generation, self._id)
            is_running_here = job.phase != "forming" and job.has_member(self._id)
            is_free = attempt is None and self._spawner.is_ready and not is_running_here and not job.is_over
            # A spare offers new ports for each generation, since those that were free long ago may not be so now.
            if is_free and (self._id not in job.waiting or job.phase == "forming" != self._job.phase):
                job.waiting[self._id] = self._node(job)
            job.advance(options, alive, has_waited)

        self._job = self._store.update(change)
        self._store.forget(lost)
        self._has_joined |= not self._job.is_over and (self._id in self._job.waiting or self._job.has_member(self._id))
        self._unreported, self._shared_at = None, time.monotonic()
        self._reached_at = self._shared_at

    def _node(self, job: Job) -> Node:
        first, second = free_ports(2)
        return Node(
            self._id,
            self._address,
            (self._options.port or first if not job.history else first, second),
            len(self._slots),
        )

    def _endure(self, error: Unreachable) -> int | None:
        if self._shared_at == self._reached_at:
            self._records.event("store_unreachable", f"{error}; trying for {self._options.rendezvous_timeout:g} s")
        self._liveness.start_afresh()
        self._shared_at = time.monotonic()
        if self._shared_at - self._reached_at < self._options.rendezvous_timeout:
            return None
        self._job.verdict = str(error)
        return 1

    def _follow(self, job: Job) -> int | None:
        attempt, now = self._attempt, time.monotonic()
        if attempt is not None and (job.phase in ("forming", "failed") or job.generation != attempt.generation):
            own = None if attempt.has_finished else attempt.fault()
            self._fail(attempt, own) if own else self._end_attempt()
            return None
        if job.phase != "forming" and job.cause is not None and len(job.history) > self._shown:
            self._shown = len(job.history)
            message = f"attempt {self._shown - 1} ended: {job.cause}\n{job.cause.detail}".rstrip()
            fields = msgspec.structs.asdict(job.cause)
            self._records.event("attempt_failed", message, at=fields.pop("time"), **fields)
        if job.is_over:
            is_leaving = attempt is not None and not attempt.is_over and now < (self._deadline or now + 1)
            if attempt is not None and not is_leaving:
                self._show_mishaps(attempt)
            return None if is_leaving else int(job.phase == "failed")
        if attempt is None and job.phase == "running" and job.has_member(self._id) and self._unreported is None:
            self._start(job)
        was_spare, self._is_spare = self._is_spare, job.phase == "running" and not job.has_member(self._id)
        if self._is_spare and not was_spare:
            self._records.event("spare", "the job has the nodes that it can use; this one waits as a spare")
        if job.phase != "forming":
            self._waiting_since = now
        elif now - self._waiting_since > self._options.rendezvous_timeout:
            job.verdict = f"only {len(job.waiting)} of the {self._options.nodes[0]} nodes that it needs have come"
            return 1
        return None

    def _start(self, job: Job) -> None:
        if not job.history and self._options.fork and self._spawner.obstacle and self._options.kind != "program":
            self._records.event("cold_starts", f"workers start cold, because {self._spawner.obstacle}")
        message = f"attempt {len(job.history)} starts with {job.world_size} workers" if job.history else None
        self._records.event("attempt_started", message, generation=job.generation, world_size=job.world_size)
        self._restarted_at = time.monotonic()
        self._attempt = Attempt(self._options, self._backend, job, self._id, self._slots, self._spawner, self._records)

    def _leave(self) -> None:
        def change(job: Job) -> None:
            if self._unreported is not None:
                job.report(*self._unreported)
            job.lose([self._id])

        with suppress(Unreachable):
            if self._options.rendezvous and self._has_joined:
                self._store.update(change)
            self._store.forget([self._id])

    def _summarise(self, status: int) -> None:
        job = self._job
        restarts = job.history[: len(job.history) - (job.phase in ("failed", "forming"))]
        preemptions = sum(restart.is_preemption for restart in restarts)
        outcome = {0: "finished", 1: f"failed ({job.verdict})"}.get(
            status
        ) or f"was stopped by {signal.Signals(status - 128).name}"
        self._records.event(
            "job_ended",
            f"the job {outcome}; restarts: {len(restarts)}, of which {preemptions} for pre-emptions; "
            f"{self._lost_seconds:.1f} s lost to them; logs in {self._records.directory}",
            status=status,
            restarts=len(restarts),
            preemptions=preemptions,
            lost_seconds=self._lost_seconds,
        )


def _is_abandoned(job: Job, lost: set[str]) -> bool:
    """Whether all that is left of an earlier job of this name is its record."""
    return bool(job.members) and all(member.id in lost for member in job.members) and job.waiting.keys() <= lost


def _reset(job: Job) -> None:
    """The generation goes on counting, so that no worker of the earlier job passes the fence."""
    for name, value in msgspec.structs.asdict(Job(version=job.version, generation=job.generation)).items():
        setattr(job, name, value)
