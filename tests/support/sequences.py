"""Runs many random sequences of the run model's moves, and counts their outcomes.

python -m tests.support.sequences [ON_DISK] [ON_S3] [SEED]
"""

import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import (
    run_state_machine_as_test,
)

from tests.support import s3
from tests.support.run_model import RunMachine

MOVES_PER_SEQUENCE = 12
SEQUENCES_PER_BATCH = 50


def run_sequences(parent_url, count, first_seed):
    """Returns how often each kind of move and outcome came up."""
    tally = Counter()

    @seed(first_seed)
    def machine():
        return RunMachine(f"{parent_url}/{uuid.uuid4().hex}", tally)

    options = settings(
        max_examples=count,
        stateful_step_count=MOVES_PER_SEQUENCE,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a sequence is short as it is, and shrinking one takes minutes
        suppress_health_check=list(HealthCheck),
    )
    logging.disable()
    try:
        run_state_machine_as_test(machine, settings=options)
    finally:
        logging.disable(logging.NOTSET)
    return tally


def _report(place, parent_url, count, first_seed):
    """The sequences run in batches, side by side, since each spends much of its time waiting for the storage."""
    started = time.monotonic()
    sizes = [min(SEQUENCES_PER_BATCH, count - done) for done in range(0, count, SEQUENCES_PER_BATCH)]
    with ProcessPoolExecutor(2 * os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        tally = Counter()
        for batch in pool.map(run_sequences, itertools.repeat(parent_url), sizes, itertools.count(first_seed)):
            tally += batch
            print(".", end="", flush=True)
    seconds = time.monotonic() - started
    print(f"\n{place}: {count} sequences in {seconds:.0f} s; nothing was lost, and no resume was wrong")
    for kind, times in sorted(tally.items()):
        print(f"  {kind}: {times}", flush=True)


if __name__ == "__main__":
    on_disk, on_s3, chosen_seed = [*map(int, sys.argv[1:]), *(5000, 100, 0)[len(sys.argv) - 1 :]]
    if on_disk:
        with tempfile.TemporaryDirectory() as scratch:
            _report("a local disk", scratch, on_disk, chosen_seed)
    if on_s3:
        s3.point_at(pytest.MonkeyPatch(), s3.start_server())
        _report("the S3 server", f"s3://{s3.BUCKET}", on_s3, chosen_seed)
