"""Parts of one job save and load apart, with `group=`."""

import re
import resource
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.saving.background import BackgroundSave
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.platform import Group
from tests.support.apart import check_groups_checkpoint_apart
from tests.support.shards import rows
from tests.support.world import errors_on, run_world

ROOT = Path(__file__).parents[2]
HALVES = [(0, 1), (2, 3)]
WHOLE_JOB = Group("all", (0, 1, 2, 3))
MATRIX = np.arange(64 * 64).reshape(64, 64)


def half_of(rank):
    return Group("half", HALVES[rank // 2])


def state_of(rank, group, mark, dim=0):
    """A rank's share of a state in which every leaf shows `mark`."""
    return {"weight": rows(MATRIX + mark, group.ranks.index(rank), len(group.ranks), dim), "mark": mark}


def contents(state):
    return state["weight"].local.tolist(), state["mark"]


def assert_loads(path, rank, group, mark, /, **options):
    loaded = hp.load(path, state_of(rank, group, -1, dim=1), **options)
    assert contents(loaded) == contents(state_of(rank, group, mark, dim=1))


def save_and_wait(verb, path, state, group):
    if verb == "save":
        hp.save(path, state, group=group)
    elif verb == "save_async":
        hp.save_async(path, state, group=group).result()
    else:
        with hp.Checkpointer(path, group=group) as checkpoints:
            checkpoints.save(1, state)


def hold_writes_until_awaited():
    """Keeps this process's background saves from writing until something waits for one. For forked ranks only."""
    is_awaited = threading.Event()
    write = NativeWriter.write

    def write_when_awaited(*arguments):
        assert is_awaited.wait(20)
        return write(*arguments)

    def releasing(wait):
        def release_and_wait(save):
            is_awaited.set()
            return wait(save)

        return release_and_wait

    NativeWriter.write = write_when_awaited
    BackgroundSave.finish = releasing(BackgroundSave.finish)
    BackgroundSave.wait_until_decided = releasing(BackgroundSave.wait_until_decided)


@pytest.mark.parametrize("teams", [HALVES, [(1, 3), (0, 2)], [(1, 2, 3), (0,)]])
def test_groups_save_resume_and_prune_apart(tmp_path, teams):
    def job(rank):
        team = next(team for team in teams if rank in team)

        def shard(array):
            return rows(array, team.index(rank), len(team))

        check_groups_checkpoint_apart(tmp_path, rank, teams, Group("team", team), shard, lambda part: part.local)

    run_world(4, job)


def test_the_halves_may_be_at_different_steps_at_the_same_time(tmp_path):
    def job(rank):
        half = half_of(rank)
        last_step = 7 if rank < 2 else 20
        with hp.Checkpointer(tmp_path / str(rank // 2), keep=2, every_steps=3, group=half) as checkpoints:
            for step in range(1, last_step + 1):
                checkpoints.maybe_save(step, state_of(rank, half, step))
            return checkpoints.resume(state_of(rank, half, 0)).state["mark"]

    assert run_world(4, job) == [6, 6, 18, 18]


@pytest.mark.parametrize("verb", ["save", "save_async", "Checkpointer"])
def test_a_failure_in_one_half_never_reaches_the_other(tmp_path, verb):
    def job(rank):
        half = half_of(rank)
        if rank == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        message = None
        try:
            save_and_wait(verb, tmp_path / str(rank // 2), state_of(rank, half, 5), half)
        except hp.HyperparError as error:
            message = str(error)
        assert_loads(tmp_path / "0", rank, WHOLE_JOB, 5)
        return message

    messages = run_world(4, job)
    assert messages[:2] == [None, None]
    assert all("on rank 3: cannot write" in message for message in messages[2:])
    assert not list(tmp_path.glob("1/**/data-*"))


def test_a_groups_unheard_failure_is_raised_by_that_group_and_not_by_the_whole_job(tmp_path):
    def job(rank):
        half = half_of(rank)
        hp.save_async(tmp_path / str(rank // 2), {"shared": np.full(3, rank == 3)}, group=half)
        hp.save(tmp_path / "whole", state_of(rank, WHOLE_JOB, 5))
        try:
            hp.load(tmp_path / "whole", state_of(rank, half, 0), group=half)
        except hp.HyperparError as error:
            return str(error)
        return None

    messages = run_world(4, job)
    assert messages[:2] == [None, None]
    assert all("shared differs between ranks 2 and 3" in message for message in messages[2:])


@pytest.mark.parametrize(
    ("make_state", "expected"),
    [
        (lambda rank: {"shared": np.full(3, rank)}, "shared differs between ranks 2 and 3"),
        (lambda rank: {"epoch": rank}, r"epoch.*ranks? 2.* 3"),
        (lambda rank: {"shared": np.zeros(rank)}, r"\[2\] on rank 2.*\[3\] on rank 3"),
    ],
)
def test_errors_name_ranks_by_their_numbers_in_the_whole_job(tmp_path, make_state, expected):
    def job(rank):
        if rank < 2:
            return None
        with pytest.raises(hp.HyperparError) as caught:
            hp.save(tmp_path, make_state(rank), group=half_of(rank))
        return str(caught.value)

    for message in run_world(4, job)[2:]:
        assert re.search(expected, message), message


@pytest.mark.parametrize("verb", ["save", "save_async", "Checkpointer"])
def test_a_group_needs_neither_rank_0_nor_any_other_outsider(tmp_path, verb):
    group = Group("odd", (1, 3))

    def job(rank):
        if rank in group.ranks:  # the others leave at once
            save_and_wait(verb, tmp_path, state_of(rank, group, 5), group)
            assert_loads(tmp_path, rank, group, 5, group=group)

    run_world(4, job)
    assert np.array_equal(hp.read(tmp_path)["weight"], MATRIX + 5)


def test_per_rank_state_goes_by_position_in_the_group(tmp_path):
    def job(rank):
        half = half_of(rank)
        hp.save(tmp_path / str(rank // 2), {"cursor": hp.PerRank(10 * rank)}, group=half)
        hp.get_platform().barrier()
        own = hp.load(tmp_path / str(rank // 2), {"cursor": hp.PerRank(-1)}, group=half)
        swapped = hp.load(tmp_path / str(1 - rank // 2), {"cursor": hp.PerRank(-1)}, group=half)
        kept = hp.load(tmp_path / "1", {"cursor": hp.PerRank(-1, resize="keep")})
        with pytest.raises(hp.HyperparError, match="each of 2 ranks, and there are now 4"):
            hp.load(tmp_path / "1", {"cursor": hp.PerRank(-1)})
        return [state["cursor"].value for state in (own, swapped, kept)]

    assert run_world(4, job) == [[0, 20, 20], [10, 30, 30], [20, 0, -1], [30, 10, -1]]
    assert hp.read(tmp_path / "1")["cursor"] == [20, 30]


def start_saving(verb, path, state, group):
    if verb == "save_async":
        hp.save_async(path, state, group=group, overwrite=True)
    else:
        hp.Checkpointer(path, group=group).save(2, state)


@pytest.mark.parametrize("replaces_another", [False, True])
@pytest.mark.parametrize("verb", ["save_async", "Checkpointer"])
@pytest.mark.parametrize("savers", HALVES)
def test_the_whole_job_loads_what_a_group_is_still_saving(tmp_path, savers, verb, replaces_another):
    group = Group("savers", savers)
    if replaces_another:
        run_world(4, lambda rank: save_and_wait(verb, tmp_path, state_of(rank, WHOLE_JOB, 1), None))

    def job(rank):
        hold_writes_until_awaited()
        if rank in savers:
            start_saving(verb, tmp_path, state_of(rank, group, 5), group)
        assert_loads(tmp_path, rank, WHOLE_JOB, 5)

    run_world(4, job)


@pytest.mark.parametrize("replaces_another", [False, True])
@pytest.mark.parametrize("verb", ["save_async", "Checkpointer"])
def test_a_group_loads_what_the_whole_job_is_still_saving(tmp_path, verb, replaces_another):
    if replaces_another:
        run_world(4, lambda rank: save_and_wait(verb, tmp_path, state_of(rank, WHOLE_JOB, 1), None))

    def job(rank):
        hold_writes_until_awaited()
        start_saving(verb, tmp_path, state_of(rank, WHOLE_JOB, 5), None)
        assert_loads(tmp_path, rank, half_of(rank), 5, group=half_of(rank))

    run_world(4, job)


@pytest.mark.parametrize("verb", ["save", "save_async", "Checkpointer", "load"])
@pytest.mark.parametrize(
    ("make_group", "expected"),
    [
        (lambda rank: Group("other", (1 - rank,)), "is not a member of the group 'other'"),
        (lambda rank: Group("wide", (0, 1, 2)), "the group 'wide' does not fit this job"),
        (lambda rank: Group("backwards", (1, 0)), "expected ascending ranks from 0 to 1"),
        (lambda rank: Group("empty", ()), "the group 'empty' does not fit this job"),
        (lambda rank: "dp", "expected a group, found 'dp'"),
        (lambda rank: [0, 1], "expected a group, found [0, 1]"),
    ],
)
def test_a_group_that_this_rank_cannot_use_is_refused(tmp_path, verb, make_group, expected):
    def job(rank):
        if verb == "load":
            hp.load(tmp_path, {"epoch": 1}, group=make_group(rank))
        else:
            save_and_wait(verb, tmp_path, {"epoch": 1}, make_group(rank))

    assert all(expected in message for message in errors_on(2, job))
    assert not list(tmp_path.iterdir())


EXITING_JOB = """
import resource, sys, hyperpar as hp
from tests.checkpoint.test_groups import half_of, state_of
from tests.support.world import start_world

def job(rank):
    if str(rank) == sys.argv[2]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    hp.save_async(f"{sys.argv[1]}/{rank // 2}", state_of(rank, half_of(rank), 5), group=half_of(rank))

processes, outcomes = start_world(4, job)
print([process.join() or process.exitcode for process in processes])
"""


@pytest.mark.parametrize(("failing", "statuses"), [(None, [0, 0, 0, 0]), (2, [0, 0, 1, 1]), (1, [1, 1, 0, 0])])
def test_exit_waits_for_a_groups_save_and_fails_only_in_that_group(tmp_path, failing, statuses):
    command = [sys.executable, "-c", EXITING_JOB, tmp_path, str(failing)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == str(statuses), done.stderr
    is_committed = [(tmp_path / half / MANIFEST_NAME).exists() for half in "01"]
    assert is_committed == [status == 0 for status in statuses[::2]]
