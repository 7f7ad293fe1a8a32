"""Kills ranks and fails their I/O at random while they save, commit and prune, then checks what is left.

python -m tests.support.campaign [ROUNDS] [SEED]
"""

import errno
import itertools
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np

import hyperpar as hp
from hyperpar.formats.native.manifest import MANIFEST_NAME
from tests.support.shards import rows
from tests.support.world import run_world, start_world

FAULTS = ("kill at a file operation", "kill at a time", "no space", "I/O error", "file size limit")
FILE_EVENTS = {"open", "os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "os.listdir"}
KEEP, KEEP_EVERY, STEPS_PER_ROUND, ROUNDS_PER_RUN = 2, 7, 3, 25


def state_of(stamp, rank, size):
    """Every part carries the stamp, which differs between attempts at one step too."""
    return {
        "sharded": rows(np.full((48, 2048), stamp), rank, size),
        "replicated": np.full((300, 100), stamp),
        "cursor": hp.PerRank(stamp, resize=lambda saved, rank, size: saved[-1]),
        "stamp": stamp,
    }


def stamps_in(state):
    arrays = (getattr(state["sharded"], "local", state["sharded"]), state["replicated"])
    cursors = state["cursor"] if isinstance(state["cursor"], list) else [state["cursor"].value]
    return {state["stamp"], *cursors, *(int(value) for array in arrays for value in np.unique(array))}


def arm(fault, countdown, root):
    """From the nth file operation under `root` on, the process dies or the storage fails, once or for good."""
    if fault == "file size limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (countdown * 2000,) * 2)
        return
    counter, fsync = itertools.count(), os.fsync

    def strike():
        number = next(counter)
        if number == countdown and fault == "kill at a file operation":
            os.kill(os.getpid(), signal.SIGKILL)
        if number == countdown and fault == "I/O error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if number >= countdown and fault == "no space":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(lambda event, args: event in FILE_EVENTS and str(args[0]).startswith(str(root)) and strike())
    os.fsync = lambda descriptor: (strike(), fsync(descriptor))


def play_round(rng, root, number):
    """Returns the fault, whether it stopped the job, and the stamps that some rank saw acknowledged."""
    size, fault = rng.randint(1, 3), rng.choice(FAULTS)
    victim = rng.choice([0, rng.randrange(size)])  # rank 0 commits and prunes, so it gets more than its share
    countdown, waits = rng.randrange(130 if victim == 0 else 30), [rng.random() < 0.4 for _ in range(STEPS_PER_ROUND)]
    heard, tell = os.pipe()

    def job(rank):
        logging.disable()
        checkpoints = hp.Checkpointer(root / "run", KEEP, keep_every=KEEP_EVERY)
        first = (checkpoints.resume(state_of(0, rank, size)).step or 0) + 1
        if rank == victim:
            arm(fault, countdown, root)
        for step, blocking in enumerate(waits, first):
            stamp = step * 10_000 + number
            checkpoints.save(step, state_of(stamp, rank, size), wait=blocking)
            checkpoints.wait()
            os.write(tell, f"run {stamp}\n".encode())
            replacing = hp.save if blocking else lambda *args, **options: hp.save_async(*args, **options).result()
            replacing(root / "single", state_of(stamp, rank, size), overwrite=True)
            os.write(tell, f"single {stamp}\n".encode())

    processes, outcomes = start_world(size, job)
    os.close(tell)
    if fault == "kill at a time":
        time.sleep(rng.uniform(0, 0.15))
        processes[victim].kill()
    results = []
    try:
        for outcome in outcomes:
            assert wait([outcome], 60), f"a rank hangs after: {fault}"
            try:
                results.append(outcome.recv())
            except (EOFError, OSError):
                results.append((False, "died"))
    finally:
        for process in processes:
            process.kill()
            process.join()
    if not fault.startswith("kill"):
        assert len({succeeded for succeeded, _ in results}) == 1, f"only some ranks heard of the failure: {results}"
        assert all(succeeded or "hyperpar.errors." in text for succeeded, text in results), results
    with open(heard) as lines:
        return fault, not all(succeeded for succeeded, _ in results), [line.split() for line in lines]


def check(rng, root, acknowledged):
    for manifest in root.rglob(MANIFEST_NAME):
        assert len(stamps_in(hp.read(manifest.parent))) == 1, f"{manifest.parent} is a mix"
    if acknowledged["single"]:
        assert hp.read(root / "single")["stamp"] // 10_000 >= max(acknowledged["single"]) // 10_000
    for stamp in acknowledged["run"]:
        if stamp // 10_000 % KEEP_EVERY == 0 or (stamp == max(acknowledged["run"]) and not newer_exists(root, stamp)):
            assert hp.read(root / "run" / f"step_{stamp // 10_000:09d}")["stamp"] == stamp
    size = rng.randint(1, 3)

    def resume(rank):
        logging.disable()
        resumed = hp.Checkpointer(root / "run").resume(state_of(0, rank, size))
        return resumed.step or 0, stamps_in(resumed.state), [note for note in resumed.report.notes if "passed" in note]

    for step, (stamp, *others), passed_over in run_world(size, resume):
        assert (stamp // 10_000, others, passed_over) == (step, [], [])
        assert stamp >= max(acknowledged["run"], default=0)


def newer_exists(root, stamp):
    return any(int(path.parent.name[5:]) > stamp // 10_000 for path in (root / "run").glob(f"*/{MANIFEST_NAME}"))


def run_campaign(folder, rounds, seed):
    """Counts the rounds by (fault, whether it stopped the job)."""
    rng, tally = random.Random(seed), Counter()
    for number in range(rounds):
        if number % ROUNDS_PER_RUN == 0:
            root, acknowledged = Path(folder, str(number)), {"run": set(), "single": set()}
        fault, stopped, heard = play_round(rng, root, number)
        for place, stamp in heard:
            acknowledged[place].add(int(stamp))
        tally[fault, stopped] += 1
        check(rng, root, acknowledged)
    return tally


if __name__ == "__main__":
    count, first_seed = [*map(int, sys.argv[1:]), *(500, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        found = run_campaign(scratch, count, first_seed)
    for kind in FAULTS:
        print(f"{kind}: {found[kind, True] + found[kind, False]} rounds, of which {found[kind, True]} stopped the job")
    print(f"{count} rounds: no acknowledged checkpoint was lost, and none was mixed")
