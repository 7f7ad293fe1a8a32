"""This node's workers for one generation of the job."""

import os
import signal
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hyperpar.errors import name_ranks
from hyperpar.platform import Backend, Launch
from hyperpar.restart import heartbeat
from hyperpar.restart.causes import Cause, first_cause
from hyperpar.restart.supervisor import fence
from hyperpar.restart.supervisor.forkserver import Request, kill_group
from hyperpar.restart.supervisor.job import Job
from hyperpar.restart.supervisor.options import Options
from hyperpar.restart.supervisor.records import Records
from hyperpar.restart.supervisor.spawner import Process, Spawner
from hyperpar.restart.supervisor.worker import RECORDS_VARIABLE, STACKS_SIGNAL

_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_WAIT_FOR_CAUSE_SECONDS = 1.0
_EXIT_LAG_SECONDS = 0.05  # a killed rank's peers can notice before its parent does
_WAIT_FOR_SERVICE_SECONDS = 1.0
_WAIT_FOR_STACKS_SECONDS = 0.2
_WAIT_FOR_DEATH_SECONDS = 60.0


@dataclass
class _Worker:
    rank: int
    slot: int
    process: Process
    beat: heartbeat.Heartbeat
    records: str

    @property
    def has_finished(self) -> bool:
        return bool(self.beat.finished) or self.process.status == 0

    def read(self, kind: str) -> bytes:
        with suppress(OSError):
            return Path(f"{self.records}.{kind}").read_bytes()
        return b""


class Attempt:
    def __init__(
        self,
        options: Options,
        backend: Backend | None,
        job: Job,
        node: str,
        slots: list[int],
        spawner: Spawner,
        records: Records,
    ) -> None:
        self.generation, self._options, self._spawner, self._records = job.generation, options, spawner, records
        self._scratch = tempfile.TemporaryDirectory(prefix="hyperpar-attempt-")
        self._began, self._first_fault = time.monotonic(), 0.0
        self._service: Process | None = None
        self._workers: list[_Worker] = []
        self._was_told_to_stop = False
        position = [member.id for member in job.members].index(node)
        first, count = sum(member.workers for member in job.members[:position]), job.members[position].workers
        host, (port, _) = job.members[0].address, job.members[0].ports
        for local_rank, slot in enumerate(slots[:count]):
            launch = Launch("torchrun", first + local_rank, job.world_size, local_rank, count, host=host, port=port)
            variables = _variables(options, job, launch, position, slots) | dict(
                backend.variables(launch) if backend else {}
            )
            if launch.rank == 0 and backend is not None and backend.service is not None:
                self._start_service(backend.service, variables, port)
            self._start_worker(launch.rank, slot, variables)

    @property
    def has_finished(self) -> bool:
        """Whether every script has run to its end, unasked, whatever becomes of its process afterwards."""
        return not self._was_told_to_stop and all(worker.has_finished for worker in self._workers)

    @property
    def is_over(self) -> bool:
        return all(worker.process.status is not None for worker in self._workers)

    @property
    def is_training(self) -> bool:
        return any(worker.beat.pings for worker in self._workers)

    @property
    def last_progress(self) -> float | None:
        return max((worker.beat.time for worker in self._workers if worker.beat.pings), default=None)

    def slot_of(self, rank: int | None) -> int | None:
        return next((worker.slot for worker in self._workers if worker.rank == rank), None)

    def fault(self) -> Cause | None:
        """If all that is known so far is that a peer has gone, it waits a little for the reason."""
        if not (causes := [cause for worker in self._workers if (cause := self._ending(worker))]):
            return self._hang()
        self._first_fault = self._first_fault or time.monotonic()
        cause = first_cause(causes)
        is_settled = self.is_over or time.monotonic() - self._first_fault > _WAIT_FOR_CAUSE_SECONDS
        return cause if is_settled or not cause.is_symptom else None

    def stop(self, number: int) -> None:
        self._was_told_to_stop = True
        for worker in self._workers:
            worker.process.send(number)

    def mishaps(self) -> list[str]:
        """What has gone wrong with workers that were leaving anyway."""
        found = []
        for worker in self._workers:
            if worker.process.status is None:
                found.append(f"rank {worker.rank} has not exited in time, and is killed; --grace sets that time")
            elif (cause := _recorded(worker)) is not None and not cause.is_symptom:
                found.append(f"while stopping, {cause}\n{cause.detail}".rstrip())
            elif worker.beat.finished and worker.process.status:
                found.append(f"rank {worker.rank} ran to its end, and then exited with status {worker.process.status}")
        return found

    def end(self, cause: Cause | None = None) -> None:
        """Returns once the processes are gone, and their devices and ports are free. The cascade is not shown."""
        processes = [worker.process for worker in self._workers] + ([self._service] if self._service else [])
        for process in (process for process in processes if process.status is None):
            kill_group(process.pid)
        deadline = time.monotonic() + _WAIT_FOR_DEATH_SECONDS
        while any(process.status is None for process in processes) and time.monotonic() < deadline:
            self._spawner.wait(0.1)
        for worker in self._workers:
            if cause is not None and not cause.is_preemption and worker.rank != cause.rank:
                self._records.skip_errors(f"rank{worker.rank}")
        for worker in self._workers:
            cause = _recorded(worker)
            self._records.keep(
                f"rank{worker.rank}", (cause.detail if cause else "") + worker.read("stacks").decode(errors="replace")
            )
        self._scratch.cleanup()

    def _start_service(self, module: str, variables: dict[str, str], port: int) -> None:
        variables = variables | {RECORDS_VARIABLE: f"{self._scratch.name}/service"}
        self._service = self._spawner.spawn(
            Request("module", (module,), variables, *self._records.outputs("service", echo=False), is_service=True)
        )
        deadline = time.monotonic() + _WAIT_FOR_SERVICE_SECONDS
        while (
            self._spawner.obstacle is None and time.monotonic() < deadline
        ):  # a client that is early backs off for long
            with suppress(OSError), socket.create_connection((variables["MASTER_ADDR"], port), 0.1):
                return
            time.sleep(0.002)

    def _start_worker(self, rank: int, slot: int, variables: dict[str, str]) -> None:
        records = f"{self._scratch.name}/{rank}"
        beat = heartbeat.open_heartbeat(f"{records}.beat")
        variables |= {
            RECORDS_VARIABLE: records,
            heartbeat.ENVIRONMENT_VARIABLE: f"{records}.beat",
            "HYPERPAR_SLOT": str(slot),
        }
        request = Request(self._options.kind, self._options.command, variables, *self._records.outputs(f"rank{rank}"))
        self._workers.append(worker := _Worker(rank, slot, self._spawner.spawn(request), beat, records))
        self._records.event("worker_started", generation=self.generation, rank=rank, pid=worker.process.pid)

    def _ending(self, worker: _Worker) -> Cause | None:
        status, at = worker.process.status, worker.process.ended_at
        if status is None or worker.has_finished:
            return None
        if (recorded := _recorded(worker)) is not None:
            return recorded
        if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
            return Cause(at - _EXIT_LAG_SECONDS, "was pre-empted by SIGTERM", worker.rank, is_preemption=True)
        if status > 0:
            return Cause(at - _EXIT_LAG_SECONDS, f"exited with status {status}", worker.rank)
        name = {int(number): number.name for number in signal.Signals}.get(-status, f"signal {-status}")
        # Frameworks abort when they lose a peer.
        return Cause(at - _EXIT_LAG_SECONDS, f"was killed by {name}", worker.rank, is_symptom=status == -signal.SIGABRT)

    def _hang(self) -> Cause | None:
        now, options = time.monotonic(), self._options
        running = [worker for worker in self._workers if not worker.has_finished and worker.process.status is None]
        stopped = [worker for worker in running if worker.process.stopped_at is not None]
        watched = [worker for worker in running if worker.beat.pings]
        if any(now - (worker.process.stopped_at or now) > options.step_limit for worker in stopped):
            summary = f"hung: it has been stopped for {options.step_limit:g} s"
        elif watched:
            # Ranks wait for each other, so one's long allowance is everyone's.
            limit = max(self._limit(worker.beat) for worker in running if worker.beat.pings or worker.beat.slow_work)
            if now - min(worker.beat.time for worker in watched) <= limit:
                return None
            summary = f"hung: no ping for {limit:g} s"
        elif running and not self.is_training and options.start_up_limit and now - self._began > options.start_up_limit:
            summary = f"hung: no ping in its first {options.start_up_limit:g} s; does it call hyperpar.restart.ping()?"
        else:
            return None
        stacks, candidates = self._stacks(running), stopped or watched or running
        fewest = min(worker.beat.pings for worker in candidates)
        behind = sorted((worker for worker in candidates if worker.beat.pings == fewest), key=lambda own: own.beat.time)
        # Ranks that wait for another are all at the same call.
        odd = [worker for worker in behind if len(behind) > 1 and [worker.rank] in stacks.values()]
        suspects = odd or behind
        detail = "".join(f"{name_ranks(ranks)}, innermost call first:\n{stack}" for stack, ranks in stacks.items())
        return Cause(time.time(), summary, suspects[0].rank, detail, is_symptom=len(suspects) > 1)

    def _limit(self, beat: heartbeat.Heartbeat) -> float:
        is_slow = beat.slow_work > 0 or beat.pings - beat.earlier_pings < 2  # the first step compiles
        return float(max(beat.allowance, self._options.slow_limit if is_slow else self._options.step_limit))

    def _stacks(self, running: list[_Worker]) -> dict[str, list[int]]:
        listening = [worker for worker in running if os.path.exists(f"{worker.records}.stacks")]
        for worker in listening:
            worker.process.send(STACKS_SIGNAL)
        time.sleep(_WAIT_FOR_STACKS_SECONDS)
        ranks: dict[str, list[int]] = {}
        for worker in listening:
            lines = worker.read("stacks").decode(errors="replace").splitlines(keepends=True)
            stack = "".join(
                line for line in lines if line.startswith("  ") and "runpy" not in line and "/supervisor/" not in line
            )
            ranks.setdefault(stack or "  no stack\n", []).append(worker.rank)
        return ranks


def _recorded(worker: _Worker) -> Cause | None:
    with suppress(msgspec.DecodeError):
        return msgspec.structs.replace(msgspec.json.decode(worker.read("cause"), type=Cause), rank=worker.rank)
    return None


def _variables(options: Options, job: Job, launch: Launch, node_rank: int, slots: list[int]) -> dict[str, str]:
    values = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.world_size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": launch.local_world_size,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": len(job.members),
        "ROLE_NAME": options.role,
        "ROLE_RANK": launch.rank,
        "ROLE_WORLD_SIZE": launch.world_size,
        "MASTER_ADDR": launch.host,
        "MASTER_PORT": launch.port,
        "HYPERPAR_PORT": job.members[0].ports[1],
        "TORCHELASTIC_RESTART_COUNT": len(job.history),
        "TORCHELASTIC_MAX_RESTARTS": options.controller.max_failures,
        "TORCHELASTIC_RUN_ID": options.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if options.rendezvous:
        guard = fence.Fence(options.rendezvous, options.job_id, job.generation, options.rendezvous_timeout)
        values[fence.ENVIRONMENT_VARIABLE] = msgspec.json.encode(guard).decode()
    for name in _DEVICE_LISTS if len(slots) < options.workers[1] else ():  # a retired slot's device goes with it
        devices = os.environ[name].split(",") if name in os.environ else list(map(str, range(options.workers[1])))
        values[name] = ",".join(devices[slot] for slot in slots if slot < len(devices))
    return {name: str(value) for name, value in values.items()}
