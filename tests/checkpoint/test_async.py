import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.saving import pending, staging, streams
from hyperpar.checkpoint.saving.saver import plain_saver
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.platform.numpy_platform import ArrayView
from tests.support.shards import cut, random_array, random_layout, rows, same_bits
from tests.support.world import PipePlatform, errors_on, run_world

ROOT = Path(__file__).parents[2]


def filled(value, rank, size):
    return {"w": rows(np.full((64, 1024), value), rank, size), "shared": np.full(9, value), "step": [value]}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class OnDevice(ArrayView):
    """Copies land only when they are waited for, as a device's may."""

    on_host = False
    allocated = 0

    @staticmethod
    def allocate_pinned(nbytes):
        OnDevice.allocated += 1
        return np.zeros(nbytes, np.uint8)

    def start_copy(self, box, out):
        return lambda: np.copyto(out, self.read(box).view(out.dtype))


def test_the_state_may_change_as_soon_as_the_call_returns(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = {
        f"t{n}": random_array(rng, (rng.integers(9), 70), dtype) for n, dtype in enumerate(["bfloat16", "int64"] * 4)
    }
    layouts = {name: random_layout(rng, array.shape, 3) for name, array in arrays.items()}
    monkeypatch.setattr(streams, "SLAB_BYTES", 256)
    monkeypatch.setattr(staging, "_BUFFER_BYTES", 1024)
    proceed, write = threading.Event(), NativeWriter.write
    monkeypatch.setattr(NativeWriter, "write", lambda *args: proceed.wait() and write(*args))

    def job(rank):
        own = {name: array.copy() for name, array in arrays.items()}
        state = {name: cut(own[name], layouts[name][rank]) for name in own if layouts[name][rank]}
        state |= {"log": [1], "cursor": hp.PerRank(np.full(2, rank))}
        saving = hp.save_async(tmp_path, state)
        for array in (*own.values(), state["cursor"].value):
            array[...] = 7
        state["log"].append(2)
        proceed.set()
        saving.result()

    run_world(3, job)
    stored = hp.read(tmp_path)
    assert all(same_bits(stored[name], array) for name, array in arrays.items())
    assert (stored["log"], [own.tolist() for own in stored["cursor"]]) == ([1], [[0, 0], [1, 1], [2, 2]])
    assert not list(tmp_path.glob("*.receipt"))


def test_it_commits_with_no_further_call_and_no_collective_off_the_main_thread(tmp_path, monkeypatch):
    threads, gather = set(), PipePlatform.all_gather_bytes
    monkeypatch.setattr(PipePlatform, "all_gather_bytes", lambda *a: threads.add(threading.get_ident()) or gather(*a))

    def job(rank):
        saving = hp.save_async(tmp_path, filled(1, rank, 3))
        wait_until((tmp_path / MANIFEST_NAME).exists)
        saving.result()
        return threads == {threading.get_ident()}

    assert all(run_world(3, job))


def test_staging_memory_is_reused_and_pinned_for_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "SLAB_BYTES", 512)
    monkeypatch.setattr(OnDevice, "allocated", 0)
    for value in range(3):
        array = np.arange(1000).reshape(50, 20) + value
        saving = hp.save_async(tmp_path / str(value), {"device": OnDevice(array), "host": array.T.copy().T})
        array[...] = -1
        saving.result()
        assert all(
            (stored == np.arange(1000).reshape(50, 20) + value).all()
            for stored in hp.read(tmp_path / str(value)).values()
        )
    assert OnDevice.allocated == 1


def test_a_blocking_save_streams_from_a_device_through_a_few_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "SLAB_BYTES", 512)
    monkeypatch.setattr(OnDevice, "allocated", 0)
    arrays = {name: np.arange(size, dtype=name) for name, size in {"int64": 999, "int16": 3, "float32": 700}.items()}
    hp.save(tmp_path, {name: OnDevice(array) for name, array in arrays.items()} | {"host": np.ones(3, "int32")})
    assert all(same_bits(hp.read(tmp_path)[name], array) for name, array in arrays.items())
    assert OnDevice.allocated == streams.COPIES_IN_FLIGHT


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("next_call", ["result", "save", "load"])
def test_a_failure_surfaces_on_every_rank_at_the_next_call(tmp_path, failing, next_call):
    run_world(3, lambda rank: hp.save(tmp_path, filled(1, rank, 3)))
    before = sorted(tmp_path.iterdir())

    def job(rank):
        if rank == failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # not even a receipt can be written
        saving = hp.save_async(tmp_path, filled(2, rank, 3), overwrite=True)
        try:
            saving.result() if next_call == "result" else getattr(hp, next_call)(tmp_path, filled(3, rank, 3))
        finally:
            assert hp.load(tmp_path, filled(0, rank, 3))["step"] == [1]  # it is raised once, except by result
            with pytest.raises(OSError, match="background save"):
                saving.result()

    for message in errors_on(3, job):
        assert f"on rank {failing}: cannot write" in message
    assert sorted(tmp_path.iterdir()) == before


def test_replicas_that_disagree_are_never_committed(tmp_path):
    def job(rank):
        saving = hp.save_async(tmp_path / "c", {"shared": np.full(9, rank)})
        wait_until(plain_saver(None).is_ready_to_finish)
        saving.result()

    assert all("shared differs between ranks 0 and 1" in message for message in errors_on(2, job))
    assert not (tmp_path / "c").exists()


EXITING_JOB = """
import resource, sys, numpy as np, hyperpar as hp
from tests.support.shards import rows
from tests.support.world import start_world

def job(rank):
    if str(rank) == sys.argv[2]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    hp.save_async(sys.argv[1], {"w": rows(np.ones((64, 1024)), rank, size)})

if (size := int(sys.argv[3])) == 1:
    job(0)
else:
    processes, outcomes = start_world(size, job)
    print([process.join() or process.exitcode for process in processes])
"""


@pytest.mark.parametrize(("size", "failing"), [(1, None), (1, 0), (3, None), (3, 0), (3, 2)])
def test_exit_waits_for_the_save_and_reports_its_failure_on_every_rank(tmp_path, size, failing):
    command = [sys.executable, "-c", EXITING_JOB, tmp_path, str(failing), str(size)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    statuses = str([done.returncode]) if size == 1 else done.stdout.strip()
    assert statuses == str([int(failing is not None)] * size), done.stderr
    assert done.stderr.count("hyperpar: the background save") == (0 if failing is None else size)
    assert (tmp_path / MANIFEST_NAME).exists() == (failing is None)


def test_result_works_after_the_job_has_been_stopped(tmp_path):
    def job(rank):
        saving = hp.save_async(tmp_path, filled(1, rank, 2))
        platform = hp.get_platform()
        platform.membership, platform.all_gather_bytes = lambda: None, None
        saving.result()
        return hp.read(tmp_path)["step"]

    assert run_world(2, job) == [[1], [1]]


def test_a_forked_child_has_no_part_in_the_save(tmp_path):
    saving = hp.save_async(tmp_path, {"w": np.ones(3)})
    assert run_world(1, lambda rank: pending.pending_saves()) == [[]]
    saving.result()
    assert os.listdir(tmp_path)


class Unchanging(ArrayView):
    stable = True


def test_a_tensor_that_its_backend_calls_stable_is_saved_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "allocate", None)
    state = {"replicated": Unchanging(np.arange(9000)), "small": Unchanging(np.arange(3))}
    run_world(2, lambda rank: hp.save_async(tmp_path, state).result())
    assert np.array_equal(hp.read(tmp_path)["replicated"], np.arange(9000))
