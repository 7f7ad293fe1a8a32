"""What is kept: the best steps, the last finite one, and what is not whole; and what the keeping costs."""

import math
import shutil

import ml_dtypes
import numpy as np
import pytest

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.errors import InvalidValueError, StorageError
from hyperpar.formats import finiteness
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.run_record import RECORD_NAME
from hyperpar.formats.step_names import step_name
from hyperpar.storage.local import LocalStorage
from tests.support.puppets import Puppet, state_of
from tests.support.runs import blank, inspected, steps_in, train
from tests.support.shards import data_files, rows
from tests.support.world import run_world

FLOATS = [name for name in dtypes.DTYPES if name.startswith(("float", "bfloat", "complex")) and "float4" not in name]


@pytest.mark.parametrize(("best", "kept"), [("min", [2, 5, 7]), ("max", [1, 4, 7])])
def test_the_best_steps_are_kept_across_restarts_and_a_nan_never_wins(run, best, kept):
    for step, metric in enumerate([5.0, 1.0, math.nan, math.inf, 2.0, None, 2.0], 1):
        with Puppet(run, keep=1, keep_best=2, best=best) as job:
            job.do("resume")
            job.do("save", step, metric=metric)
    assert steps_in(run) == kept
    assert inspected(run)["best_step"] == (2 if best == "min" else 4)


def test_saving_a_step_again_keeps_its_metric_or_gives_it_one(tmp_path):
    with hp.Checkpointer(tmp_path, keep=1, keep_best=1, every_steps=1) as checkpoints:
        checkpoints.maybe_save(1, blank(), metric=np.float32(2))
        checkpoints.maybe_save(2, blank())
        checkpoints.save(2, blank(), metric=np.array([1.0]))
        checkpoints.save(2, blank())
        checkpoints.maybe_save(3, blank(), metric=3)
    assert [(found["step"], found["metric"]) for found in inspected(tmp_path)["steps"]] == [(2, 1.0), (3, 3.0)]


def test_the_metric_may_come_from_any_rank(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, blank(), metric=0.5 if rank == 2 else None)
            checkpoints.save(2, blank(), metric=rank + 1)

    run_world(3, job)
    assert [found["metric"] for found in inspected(tmp_path)["steps"]] == [0.5, 1.0]


def test_keep_best_without_a_metric_is_reported(tmp_path, caplog):
    with hp.Checkpointer(tmp_path, keep=1, keep_best=1) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, blank())
    assert caplog.text.count("pass metric=") == 1


@pytest.mark.parametrize("metric", ["0.5", True, [1.0], np.ones(2), 1j, np.complex64(1j), np.array("a"), {"loss": 1}])
def test_a_bad_metric(tmp_path, metric):
    with pytest.raises(InvalidValueError, match="metric must be a real number"):
        hp.Checkpointer(tmp_path).save(1, blank(), metric=metric)


def test_the_last_finite_step_stays_and_the_user_is_told(run, caplog):
    train(run, [10, 20], keep=3)
    for step in (30, 40, 50, 60):
        with Puppet(run, keep=3) as job:
            job.do("resume")
            (warning,) = job.ask("save", step, is_finite=False).warnings
        assert f"step {step} is saved, but is NOT FINITE: there is a NaN or +inf in weight" in warning
        assert "The last finite step is 20" in warning
    assert steps_in(run) == [20, 40, 50, 60]

    with hp.Checkpointer(run, keep=3) as checkpoints:
        (note,) = checkpoints.resume(blank()).report.notes
        assert "NOT FINITE" in note
        assert "The last finite step is 20" in caplog.text
        checkpoints.save(70, blank())
    assert steps_in(run) == [50, 60, 70]


def test_one_nan_on_one_rank_is_found(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
            for step in (1, 2, 3):
                state = {f"layer{number}": rows(np.ones((9, 20_000)), rank, 3) for number in range(10)}
                state["layer9"].local[-1, -1] = np.nan if step > 1 and rank == 2 else 1
                checkpoints.save(step, state)

    run_world(3, job)
    faults = [(found["step"], found["fault"]) for found in inspected(tmp_path)["steps"]]
    assert faults == [(1, None), (3, "there is a NaN or +inf in layer9")]


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_scan_agrees_with_numpy_on_the_bits_of_every_float(dtype):
    numpy_dtype = dtypes.numpy_dtype(dtype)
    if numpy_dtype.itemsize <= 2:
        values = np.arange(256**numpy_dtype.itemsize, dtype=dtypes.raw_dtype(dtype)).view(numpy_dtype)
    else:
        largest = ml_dtypes.finfo(numpy_dtype).max
        parts = [0.0, -0.0, 1.0, largest, -largest, np.inf, -np.inf, np.nan, -np.nan]
        is_complex = numpy_dtype.kind == "c"
        values = np.array([complex(a, b) for a in parts for b in parts] if is_complex else parts, numpy_dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.complex128 if numpy_dtype.kind == "c" else np.float64)
    expected = np.isnan(wide) | np.isposinf(wide.real) | np.isposinf(wide.imag)
    raw = dtypes.as_raw(values)
    found = [finiteness.is_non_finite(raw[index : index + 1], dtype, (2,)) for index in range(len(values))]
    assert found == expected.tolist()


def test_a_mask_and_a_best_loss_of_inf_are_no_alarm(tmp_path, caplog):
    state = {"mask": np.triu(np.full((4, 4), -np.inf), 1), "best": np.array(np.inf), "lowest": math.inf}
    with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state)
        checkpoints.resume(state)
    assert (steps_in(tmp_path), caplog.text) == ([2], "")


def test_a_state_that_always_holds_a_nan_is_guarded_too(tmp_path):
    with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in range(1, 7):
            checkpoints.save(step, {"history": np.array([1, np.nan]), **state_of(step, step, is_finite=step < 4)})
    assert steps_in(tmp_path) == [3, 6]


@pytest.mark.parametrize("was_scanned", [True, False])
def test_a_finite_step_is_not_replaced_by_one_that_is_not(tmp_path, was_scanned):
    checkpoints = hp.Checkpointer(tmp_path)
    if was_scanned:
        checkpoints.save(1, state_of(1, 1))
    else:
        hp.save(tmp_path / step_name(1), state_of(1, 1))
        checkpoints.resume(blank())
    with pytest.raises(InvalidValueError, match="Save it as a later step"):
        checkpoints.save(1, state_of(2, 1, is_finite=False), wait=True)
    checkpoints.save(2, state_of(2, 1, is_finite=False), wait=True)
    assert hp.read(tmp_path / step_name(1))["stamp"] == 1


def test_steps_that_no_save_has_scanned_are_checked_on_resume_and_kept_until_one_is_finite(tmp_path, caplog):
    for step in (1, 2, 3):
        hp.save(tmp_path / step_name(step), state_of(step, step, is_finite=step == 1))
    with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
        checkpoints.save(4, checkpoints.resume(blank()).state, wait=True)
        assert f"{step_name(3)} is NOT FINITE: there is a NaN or +inf in weight" in caplog.text
        assert steps_in(tmp_path) == [1, 2, 3, 4]
        checkpoints.save(5, blank())
    assert steps_in(tmp_path) == [5]


def test_a_start_that_is_not_finite_is_reported(tmp_path):
    hp.save(tmp_path / "weights", {"w": np.array([[1, 1], [1, np.inf]], np.float16)})
    state = {"model": {"w": np.zeros((2, 2), np.float16).T}}
    (note,) = hp.Checkpointer(tmp_path / "run").resume(state, start=tmp_path / "weights").report.notes
    assert "NOT FINITE: there is a NaN or +inf in model.w" in note


def test_the_guard_and_the_best_step_outlive_the_record(tmp_path):
    with Puppet(tmp_path) as job:
        for step, is_finite, metric in ((1, True, 1.0), (2, True, 2.0), (3, True, 3.0), (4, False, 0.0)):
            job.do("save", step, is_finite=is_finite, metric=metric)
    shutil.rmtree(tmp_path / RECORD_NAME)
    with Puppet(tmp_path, keep=1, keep_best=1) as job:
        job.do("resume")
        job.do("save", 5, is_finite=False)
    assert steps_in(tmp_path) == [1, 3, 5]


@pytest.mark.parametrize("options", [{}, {"keep": 3}, {"keep": 1, "keep_every": 10}])
def test_a_step_that_is_still_being_copied_in_is_kept(tmp_path, options):
    train(tmp_path, [10, 20])
    (tmp_path / step_name(10) / MANIFEST_NAME).rename(tmp_path / "on its way")
    train(tmp_path, [21], **options)
    (tmp_path / "on its way").rename(tmp_path / step_name(10) / MANIFEST_NAME)
    assert hp.read(tmp_path / step_name(10))["stamp"] == 10


def test_what_a_crashed_save_left_is_pruned(tmp_path):
    with Puppet(tmp_path) as job:
        job.do("save", 10)
        job.do("begin_save", 20)
    train(tmp_path, [25], keep=3)
    assert sorted(path.name for path in tmp_path.glob("step_*")) == [step_name(10), step_name(25)]


def test_steps_that_a_person_has_deleted_or_copied_do_not_count_as_kept(tmp_path):
    with hp.Checkpointer(tmp_path, keep=3) as checkpoints:
        for step in (10, 20, 30):
            checkpoints.save(step, state_of(step, step), wait=True)
        shutil.rmtree(tmp_path / step_name(30))
        shutil.copytree(tmp_path / step_name(10), tmp_path / step_name(30))
        checkpoints.save(40, blank())
    assert steps_in(tmp_path) == [10, 20, 30, 40]


@pytest.mark.parametrize("interval", [{"every_steps": 5}, {"every_seconds": 1000}])
@pytest.mark.parametrize("failing", ["prepare", "write", "commit"])
def test_a_step_whose_save_failed_is_saved_when_it_is_offered_again(tmp_path, monkeypatch, interval, failing):
    def fail(*arguments):
        raise StorageError("the disk is full")

    checkpoints = hp.Checkpointer(tmp_path, **interval)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(NativeWriter, failing, fail)
        with pytest.raises(StorageError, match="the disk is full"):  # noqa: PT012
            checkpoints.save(5, blank())
            checkpoints.wait()
    assert checkpoints.maybe_save(5, blank())
    checkpoints.close()
    assert steps_in(tmp_path) == [5]
    assert not checkpoints.maybe_save(5, blank())
    checkpoints.close()


@pytest.mark.parametrize("options", [{}, {"keep": 2, "keep_every": 10, "keep_best": 1}, {"keep": "all but one"}])
def test_the_requests_of_a_save_do_not_grow_with_the_kept_steps(tmp_path, monkeypatch, options):
    looks = []
    for name in ("size", "open", "kind", "names"):
        method = getattr(LocalStorage, name)

        def counting(storage, *arguments, method=method):
            result = method(storage, *arguments)
            looks.extend([None] * (1 + len(result) // 200 if isinstance(result, list) else 1))
            return result

        monkeypatch.setattr(LocalStorage, name, counting)

    def looks_in_25_saves(kept_count):
        run = tmp_path / str(kept_count)
        hp.save(run / step_name(10), {})
        for step in range(20, 10 * kept_count + 1, 10):
            shutil.copytree(run / step_name(10), run / step_name(step))
        keep = kept_count - 1 if options.get("keep") == "all but one" else options.get("keep")
        with hp.Checkpointer(run, **{**options, "keep": keep}) as checkpoints:
            first = checkpoints.resume({}).step + 1
            for step in range(first, first + 30):
                if step == first + 5:
                    looks.clear()
                checkpoints.save(step, {}, metric=1.0, wait=True)
        return len(looks)

    assert looks_in_25_saves(2000) <= 1.05 * looks_in_25_saves(100)


def test_a_nan_in_one_ranks_own_value_is_found(tmp_path):
    def job(rank):
        with hp.Checkpointer(tmp_path, keep=1) as checkpoints:
            for step in (1, 2, 3):
                own = {"odd": np.zeros(3, np.uint8), "none": np.zeros(0), "weight": np.ones(100_000, np.float32)}
                own["weight"][-1] = np.nan if step > 1 and rank == 1 else 1
                checkpoints.save(step, {"expert": hp.PerRank(own)})

    run_world(2, job)
    assert steps_in(tmp_path) == [1, 3]


def test_a_step_that_lacks_a_file_is_not_the_last_finite_one(tmp_path, caplog):
    with hp.Checkpointer(tmp_path, keep=3) as checkpoints:
        for step in (10, 20, 30):
            checkpoints.save(step, blank(), wait=True)
        data_files(tmp_path / step_name(30))[0].unlink()
        for step in (40, 50, 60):
            checkpoints.save(step, state_of(step, step, is_finite=False))
    assert steps_in(tmp_path) == [20, 40, 50, 60]
    assert caplog.text.count("The last finite step is 20") == 3
