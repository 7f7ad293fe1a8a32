"""Tells whether a node's workers have hung, and which of them is to blame."""

import time

from hyperpar.errors import name_ranks
from hyperpar.restart.causes import Cause
from hyperpar.restart.supervisor.options import Options
from hyperpar.restart.supervisor.stacks import ALL_THREADS_SIGNAL, ONE_THREAD_SIGNAL, Stacks
from hyperpar.restart.supervisor.workers import Worker

_WAIT_FOR_STACKS_SECONDS = 0.5
_STACKS_POLL_SECONDS = 0.05


def find_hang(workers: list[Worker], options: Options, started_at: float, held_up_at: float) -> Cause | None:
    """Checks the workers' heartbeats against the time limits.

    Args:
        workers: All of an attempt's workers on this node.
        options: The time limits.
        started_at: When the attempt started, on the monotonic clock.
        held_up_at: When the supervisor last kept the workers waiting. Their silence until then does not count.

    Returns:
        The hang, with the workers' stacks and the rank that it is blamed on. None if there is no hang.
    """
    running = [worker for worker in workers if worker.process.is_alive and not worker.has_finished]
    if not running:
        return None
    summary = _stopped_too_long(running, options)
    summary = summary or _silent_too_long(running, options, held_up_at)
    summary = summary or _starting_too_long(workers, options, max(started_at, held_up_at))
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


def _silent_too_long(running: list[Worker], options: Options, held_up_at: float) -> str | None:
    now = time.monotonic()
    training = [worker for worker in running if worker.has_pinged]
    if not training:
        return None
    # Ranks wait for each other, so the longest limit of any rank applies to them all.
    busy = [worker for worker in running if worker.has_pinged or worker.heartbeat.slow_work]
    limit = max(_silence_limit(worker, options) for worker in busy)
    oldest_sign_of_life = min(worker.heartbeat.time for worker in training)
    if now - max(oldest_sign_of_life, held_up_at) <= limit:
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
    listening = [worker for worker in running if worker.files.read_stacks().main_thread is not None]
    _ask_for_stacks(listening, ALL_THREADS_SIGNAL)
    crowded = [worker for worker in listening if worker.files.read_stacks().is_cut_short]
    _ask_for_stacks(crowded, ONE_THREAD_SIGNAL)

    ranks_by_stack: dict[str, list[int]] = {}
    for worker in listening:
        stack = _describe_stack(worker.files.read_stacks(), worker.heartbeat.pinging_thread)
        ranks_by_stack.setdefault(stack, []).append(worker.rank)
    return ranks_by_stack


def _ask_for_stacks(workers: list[Worker], signal_number: int) -> None:
    """Returns once each worker has written something and has paused, or the time is up. A stopped one cannot answer."""
    able = [worker for worker in workers if worker.process.stopped_at is None]
    before = [worker.files.read_stacks().text for worker in able]
    for worker in able:
        worker.process.send_signal(signal_number)

    deadline = time.monotonic() + _WAIT_FOR_STACKS_SECONDS
    previous = before
    while able and time.monotonic() < deadline:
        time.sleep(_STACKS_POLL_SECONDS)
        latest = [worker.files.read_stacks().text for worker in able]
        all_have_answered = all(new != old for new, old in zip(latest, before, strict=True))
        if all_have_answered and latest == previous:
            return
        previous = latest


def _describe_stack(stacks: Stacks, pinging_thread: int) -> str:
    """Leaves out helper threads, such as a data loader's. Where they happen to be says nothing of a hang."""
    description = stacks.main_frames or "  no stack\n"
    trains_in_another_thread = pinging_thread != stacks.main_thread and pinging_thread in stacks.frames
    if trains_in_another_thread:
        description += f"and in the thread that pings:\n{stacks.frames[pinging_thread]}"
    return description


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
