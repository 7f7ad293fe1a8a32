"""Tells whether a node's workers have hung, and which of them is to blame."""

import os
import time

from hyperpar.errors import name_ranks
from hyperpar.restart.causes import Cause
from hyperpar.restart.supervisor.options import Options
from hyperpar.restart.supervisor.worker_files import STACKS_SIGNAL
from hyperpar.restart.supervisor.workers import Worker

_WAIT_FOR_STACKS_SECONDS = 0.2


def find_hang(workers: list[Worker], options: Options, started_at: float) -> Cause | None:
    """Checks the workers' heartbeats against the time limits.

    Args:
        workers: All of an attempt's workers on this node.
        options: The time limits.
        started_at: When the attempt started, on the monotonic clock.

    Returns:
        The hang, with the workers' stacks and the rank that it is blamed on. None if there is no hang.
    """
    running = [worker for worker in workers if worker.process.is_alive and not worker.has_finished]
    if not running:
        return None
    summary = _stopped_too_long(running, options)
    summary = summary or _silent_too_long(running, options)
    summary = summary or _starting_too_long(workers, options, started_at)
    if summary is None:
        return None

    ranks_by_stack = _collect_stacks(running)
    suspects = _find_suspects(running, ranks_by_stack)
    detail = ""
    for stack, ranks in ranks_by_stack.items():
        detail += f"{name_ranks(ranks)}, innermost call first:\n{stack}"
    # With several suspects the blame is a guess. As a symptom, it yields to a surer cause and costs no worker slot.
    is_a_guess = len(suspects) > 1
    return Cause(time.time(), summary, suspects[0].rank, detail, is_symptom=is_a_guess)


def _stopped_too_long(running: list[Worker], options: Options) -> str | None:
    for worker in running:
        stopped_at = worker.process.stopped_at
        if stopped_at is not None and time.monotonic() - stopped_at > options.step_limit:
            return f"hung: it has been stopped for {options.step_limit:g} s"
    return None


def _silent_too_long(running: list[Worker], options: Options) -> str | None:
    now = time.monotonic()
    training = [worker for worker in running if worker.has_pinged]
    if not training:
        return None
    # Ranks wait for each other, so the longest limit of any rank applies to them all.
    busy = [worker for worker in running if worker.has_pinged or worker.heartbeat.slow_work]
    limit = max(_silence_limit(worker, options) for worker in busy)
    oldest_sign_of_life = min(worker.heartbeat.time for worker in training)
    if now - oldest_sign_of_life <= limit:
        return None
    return f"hung: no ping for {limit:g} s"


def _silence_limit(worker: Worker, options: Options) -> float:
    heartbeat = worker.heartbeat
    # A script may ping at the start of a step, so only the second ping shows that the first step has compiled.
    may_be_compiling = heartbeat.pings - heartbeat.earlier_pings < 2
    is_slow = may_be_compiling or heartbeat.slow_work > 0
    limit = options.slow_work_limit if is_slow else options.step_limit
    return float(max(heartbeat.allowance, limit))


def _starting_too_long(workers: list[Worker], options: Options, started_at: float) -> str | None:
    limit = options.start_up_limit
    if limit is None or any(worker.has_pinged for worker in workers):
        return None
    if time.monotonic() - started_at <= limit:
        return None
    return f"hung: no ping in its first {limit:g} s; does it call hyperpar.restart.ping()?"


def _collect_stacks(running: list[Worker]) -> dict[str, list[int]]:
    """Asks the workers for their stacks, and returns the ranks that have each distinct one."""
    # The signal would kill a process that has no handler for it, such as a program that is not Python.
    listening = [worker for worker in running if os.path.exists(worker.files.stacks_path)]
    for worker in listening:
        worker.process.send_signal(STACKS_SIGNAL)
    time.sleep(_WAIT_FOR_STACKS_SECONDS)

    ranks_by_stack: dict[str, list[int]] = {}
    for worker in listening:
        lines = worker.files.read_stacks().splitlines(keepends=True)
        stack = "".join(line for line in lines if _is_frame_of_the_script(line))
        ranks_by_stack.setdefault(stack or "  no stack\n", []).append(worker.rank)
    return ranks_by_stack


def _is_frame_of_the_script(line: str) -> bool:
    """Frames are indented. The other lines name threads, and would make equal stacks differ."""
    is_frame = line.startswith("  ")
    is_start_up_code = "runpy" in line or "/supervisor/" in line
    return is_frame and not is_start_up_code


def _find_suspects(running: list[Worker], ranks_by_stack: dict[str, list[int]]) -> list[Worker]:
    """Returns the workers that the others may be waiting for, the one that has been silent the longest first."""
    stopped = [worker for worker in running if worker.process.stopped_at is not None]
    training = [worker for worker in running if worker.has_pinged]
    candidates = stopped or training or running

    # A worker that is in fact running may ping at any moment, so each count is read only once.
    pings = {worker.rank: worker.heartbeat.pings for worker in candidates}
    fewest_pings = min(pings.values())
    behind = [worker for worker in candidates if pings[worker.rank] == fewest_pings]
    behind.sort(key=lambda worker: worker.heartbeat.time)

    # Ranks that wait for another are all at the same call, so one with a stack of its own stands out.
    alone_at_a_call = [worker for worker in behind if [worker.rank] in ranks_by_stack.values()]
    return alone_at_a_call or behind
