"""Each Checkpointer owns its pending save, its failure and its staging memory, and so do the plain calls."""

import gc
import subprocess
import sys
import threading
import weakref
from itertools import combinations

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.saving import pending, streams
from hyperpar.checkpoint.saving.background import BackgroundSave
from hyperpar.errors import AlreadyExistsError, StorageError
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.step_names import step_name
from tests.support.shards import rows
from tests.support.world import run_world

PATIENCE_SECONDS = 20


def state_of(mark):
    return {"weight": np.full(1000, mark), "mark": mark}


def mark_at(path):
    stored = hp.read(path)
    assert set(stored["weight"].tolist()) == {stored["mark"]}
    return stored["mark"]


def steps_in(run):
    return sorted(int(folder.name.removeprefix("step_")) for folder in run.glob("step_*"))


class Disk:
    """Holds up or fails the writes under chosen directories. A held write goes on once something waits for it."""

    def __init__(self):
        self.held = {}
        self.full = set()

    def hold(self, path):
        self.held[path] = threading.Event()

    def is_holding(self, path):
        return not self.held[path].is_set()

    def release(self, location):
        for path, is_released in self.held.items():
            if path.is_relative_to(location) or is_within(location, path):
                is_released.set()

    def before_write(self, location):
        for path, is_released in list(self.held.items()):
            if is_within(location, path):
                assert is_released.wait(PATIENCE_SECONDS)
        if any(is_within(location, path) for path in self.full):
            raise StorageError("the disk is full")


def is_within(location, path):
    return f"{location}/".startswith(f"{path}/")


@pytest.fixture
def disk(monkeypatch, tmp_path):
    disk = Disk()
    write = NativeWriter.write
    finish = BackgroundSave.finish

    def write_to_disk(writer, *arguments):
        disk.before_write(writer.location)
        return write(writer, *arguments)

    def release_and_finish(save):
        disk.release(save.agreed.writer.location)
        finish(save)

    monkeypatch.setattr(NativeWriter, "write", write_to_disk)
    monkeypatch.setattr(BackgroundSave, "finish", release_and_finish)
    yield disk
    disk.release(tmp_path)
    pending.leave(pending.pending_saves(), crashed=True)  # an unheard failure would set pytest's own exit status


@pytest.fixture
def buffers(monkeypatch):
    """A weak reference to each staging buffer that is allocated."""
    references = []
    allocate = streams.allocate

    def allocate_and_note(*arguments):
        buffer = allocate(*arguments)
        references.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(streams, "allocate", allocate_and_note)
    return references


def live_buffers(references):
    return [buffer for buffer in (reference() for reference in references) if buffer is not None]


@pytest.mark.parametrize("next_call", ["wait", "save", "resume", "close"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_failure_is_raised_by_its_own_checkpointer_alone(tmp_path, disk, size, next_call):
    def job(rank):
        if rank == size - 1:
            disk.full.add(tmp_path / "a")
        first = hp.Checkpointer(tmp_path / "a")
        second = hp.Checkpointer(tmp_path / "b")
        first.save(1, {"weight": rows(np.ones(9), rank, size)})
        for step in (1, 2):
            second.save(step, state_of(step))
            second.wait()
        hp.save(tmp_path / "plain", state_of(3))
        assert hp.load(tmp_path / "b", state_of(0))["mark"] == 2

        arguments = {"save": (2, state_of(2)), "resume": (state_of(0),)}.get(next_call, ())
        with pytest.raises(StorageError, match=r"background save to .*/a/step_0+1 failed.*the disk is full"):
            getattr(first, next_call)(*arguments)
        first.wait()  # it is raised once

    run_world(size, job)
    assert (steps_in(tmp_path / "a"), steps_in(tmp_path / "b")) == ([], [1, 2])


def test_one_checkpointer_does_not_wait_for_anothers_write(tmp_path, disk):
    # The name of one directory starts with the other's, but neither lies within the other.
    slow = hp.Checkpointer(tmp_path / "run")
    quick = hp.Checkpointer(tmp_path / "run-ema")
    disk.hold(tmp_path / "run")
    slow.save(1, state_of(1))
    for step in (2, 3):
        quick.save(step, state_of(step))
    assert quick.resume(state_of(0)).step == 3
    hp.save(tmp_path / "plain", state_of(4))
    assert disk.is_holding(tmp_path / "run")
    slow.wait()
    assert mark_at(tmp_path / "run") == 1


def test_savers_never_share_a_staging_buffer_and_each_reuses_its_own(tmp_path, disk, buffers):
    checkpointers = [hp.Checkpointer(tmp_path / name) for name in "ab"]
    for step in (1, 2, 3):
        for name in "ab":
            disk.hold(tmp_path / name)
        for number, checkpoints in enumerate(checkpointers):
            checkpoints.save(step, state_of(10 * step + number))
        for checkpoints in checkpointers:
            checkpoints.wait()
        assert [mark_at(tmp_path / name) for name in "ab"] == [10 * step, 10 * step + 1]
    assert len(buffers) == 2
    assert not any(np.shares_memory(*pair) for pair in combinations(live_buffers(buffers), 2))


def plain_call(name, tmp_path):
    """A call about some other checkpoint than the pending one."""
    if name == "load":
        hp.load(tmp_path / "earlier", state_of(0))
    elif name == "save":
        hp.save(tmp_path / "later", state_of(2))
    else:
        hp.save_async(tmp_path / "later", state_of(2)).result()


@pytest.mark.parametrize("name", ["save", "save_async", "load"])
def test_the_next_plain_call_waits_for_save_async_whatever_its_path(tmp_path, disk, name):
    hp.save(tmp_path / "earlier", state_of(0))
    disk.hold(tmp_path / "pending")
    hp.save_async(tmp_path / "pending", state_of(1))
    plain_call(name, tmp_path)
    assert mark_at(tmp_path / "pending") == 1


@pytest.mark.parametrize("name", ["save", "save_async", "load"])
def test_the_next_plain_call_raises_save_asyncs_failure_once(tmp_path, disk, name):
    hp.save(tmp_path / "earlier", state_of(0))
    disk.full.add(tmp_path / "pending")
    saving = hp.save_async(tmp_path / "pending", state_of(1))
    with hp.Checkpointer(tmp_path / "run") as checkpoints:  # this is no plain call
        checkpoints.save(1, state_of(1))
    with pytest.raises(StorageError, match="pending failed: the disk is full"):
        plain_call(name, tmp_path)
    assert not (tmp_path / "later").exists()
    plain_call(name, tmp_path)
    with pytest.raises(StorageError, match="the disk is full"):
        saving.result()


@pytest.mark.parametrize("size", [1, 3])
def test_a_checkpointer_for_each_save_still_orders_and_prunes(tmp_path, disk, size):
    def job(rank):
        for step in range(1, 7):
            disk.hold(tmp_path / step_name(step))
            hp.Checkpointer(tmp_path, keep=2).save(step, state_of(step))
        with pytest.raises(AlreadyExistsError, match="cannot save step 6"):
            hp.Checkpointer(tmp_path, keep=2).save(6, state_of(0))
        return steps_in(tmp_path)

    assert run_world(size, job) == [[5, 6]] * size
    assert mark_at(tmp_path) == 6


@pytest.mark.parametrize("next_call", ["save", "wait"])
def test_a_dropped_checkpointers_failure_is_raised_by_the_runs_next_one(tmp_path, disk, next_call):
    disk.full.add(tmp_path / step_name(2))
    for step in (1, 2):
        hp.Checkpointer(tmp_path, keep=1).save(step, state_of(step))
    arguments = (3, state_of(3)) if next_call == "save" else ()
    with pytest.raises(StorageError, match=r"step_0+2 failed: the disk is full"):
        getattr(hp.Checkpointer(tmp_path, keep=1), next_call)(*arguments)
    assert mark_at(tmp_path) == 1
    assert not pending.pending_saves()


def test_a_failure_stays_with_its_checkpointer_while_any_rank_still_has_that(tmp_path, disk):
    disk.full.add(tmp_path / step_name(1))

    def job(rank):
        kept = [hp.Checkpointer(tmp_path)]
        kept[0].save(1, state_of(1))
        if rank == 0:
            kept.clear()
        second = hp.Checkpointer(tmp_path)
        second.save(2, state_of(2), wait=True)
        kept.clear()
        with pytest.raises(StorageError, match="the disk is full"):
            second.wait()

    run_world(2, job)
    assert mark_at(tmp_path) == 2


def test_a_new_checkpointer_waits_for_a_dropped_ones_save(tmp_path, disk):
    disk.hold(tmp_path)
    hp.Checkpointer(tmp_path).save(1, state_of(1))
    hp.Checkpointer(tmp_path).wait()
    assert mark_at(tmp_path) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpointer_for_each_save_does_not_accumulate_staging_memory(tmp_path, disk, buffers, fails):
    if fails:
        disk.full.add(tmp_path)
    gc.disable()  # a collection may never come in a program that allocates few Python objects
    try:
        for step in range(1, 9):
            try:
                hp.Checkpointer(tmp_path).save(step, state_of(step))
            except StorageError:
                assert fails
            assert len(live_buffers(buffers)) <= 1
    finally:
        gc.enable()
    assert len(buffers) >= 4


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("path", ["run", "run/step_000000002", "link", "run/../run/"])
def test_loading_a_run_waits_for_its_pending_save(tmp_path, disk, path, size):
    (tmp_path / "link").symlink_to(tmp_path / "run")

    def job(rank):
        checkpoints = hp.Checkpointer(tmp_path / "run")
        checkpoints.save(1, state_of(1), wait=True)
        disk.hold(tmp_path / "run")
        checkpoints.save(2, state_of(2))
        return hp.load(f"{tmp_path}/{path}", state_of(0))["mark"]

    assert run_world(size, job) == [2] * size


def test_loading_a_run_leaves_its_failure_to_its_checkpointer(tmp_path, disk, caplog):
    checkpoints = hp.Checkpointer(tmp_path)
    checkpoints.save(1, state_of(1), wait=True)
    disk.full.add(tmp_path)
    checkpoints.save(2, state_of(2))
    assert hp.load(tmp_path, state_of(0))["mark"] == 1
    assert "the disk is full" in caplog.text
    with pytest.raises(StorageError, match="the disk is full"):
        checkpoints.wait()


FAILING_PROGRAM = """
import resource, numpy as np, hyperpar as hp
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
checkpoints = hp.Checkpointer("a")
checkpoints.save(1, {"weight": np.ones(4096)})
with hp.Checkpointer("b") as other:
    other.save(1, {"epoch": 1})
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 1), ("del checkpoints", 1), ("try: checkpoints.wait()\nexcept hp.HyperparError: pass", 0)],
)
def test_a_failure_that_nobody_asked_about_sets_the_exit_status(tmp_path, ending, status):
    command = [sys.executable, "-B", "-c", FAILING_PROGRAM + ending]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    assert done.stderr.count("hyperpar: the background save") == status
    assert hp.read(tmp_path / "b")["epoch"] == 1
