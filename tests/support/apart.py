"""Checks, from inside a job of four ranks, that a group needs only its own members."""

import time
from pathlib import Path

import numpy as np

import hyperpar as hp

_LONGEST_WAIT_SECONDS = 120
_LONG_MESSAGE_BYTES = 70_000


def in_turns(directory, rank, teams, work):
    """Each team of ranks calls `work(team)` in turn. Meanwhile the other ranks make no call to their framework."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for turn, team in enumerate(teams):
        if rank in team:
            work(team)
            (directory / f"turn-{turn}-rank-{rank}").touch()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not all((directory / f"turn-{turn}-rank-{member}").exists() for member in team):
            assert time.monotonic() < deadline, f"ranks {team} did not finish without the others"
            time.sleep(0.01)


def check_gathers(platform, group, count):
    def message(member, number):
        repeats = _LONG_MESSAGE_BYTES if number == 1 else number
        return f"{group.ranks} {member} {number}".encode() + bytes([member]) * repeats * member

    for number in range(count):
        gathered = platform.all_gather_bytes(message(platform.get_rank(), number), group)
        assert gathered == [message(member, number) for member in group.ranks]


def check_groups_gather_apart(platform, directory, teams, group_of):
    """`teams` are disjoint tuples of ranks, and `group_of(team)` gives a member that team's `Group`."""
    rank = platform.get_rank()
    # A team's first gather sets its connections up, so the turns come before anything else.
    in_turns(directory, rank, teams, lambda team: check_gathers(platform, group_of(team), 2))
    for number, team in enumerate(teams):
        if rank in team:
            check_gathers(platform, group_of(team), 3 + 7 * number)
    # A rank that is done enters this while the other team is still gathering.
    assert platform.all_gather_object(rank) == list(range(platform.get_world_size()))


def check_groups_checkpoint_apart(directory, rank, teams, group, shard, local_part):
    """Each team saves, prunes and resumes a run of its own, a different number of times. Then all load every run.

    Args:
        directory: Where the runs go.
        rank: This rank.
        teams: Disjoint tuples of ranks, which together are the whole job.
        group: This rank's team.
        shard: Makes of a NumPy array a tensor whose rows are split evenly over this rank's team.
        local_part: Gives this rank's rows of such a tensor, as a NumPy array.
    """
    directory = Path(directory)
    matrix = np.arange(48, dtype="float32").reshape(12, 4)

    def last_step(team):
        return 3 + 2 * teams.index(team)

    def weight(team, step):
        return matrix + 100 * team[0] + step

    def assert_holds(state, team, step):
        own_rows = np.split(weight(team, step), len(group.ranks))[group.ranks.index(rank)]
        assert np.array_equal(local_part(state["weight"]), own_rows)

    def blank():
        return {"weight": shard(np.zeros_like(matrix)), "cursor": hp.PerRank(None)}

    def train(team):
        run = directory / f"run-{team[0]}"
        with hp.Checkpointer(run, keep=2, group=group) as checkpoints:
            assert checkpoints.resume(blank()).step is None
            for step in range(1, last_step(team) + 1):
                checkpoints.save(step, {"weight": shard(weight(team, step)), "cursor": hp.PerRank([rank, step])})
        kept = sorted(int(folder.name.removeprefix("step_")) for folder in run.glob("step_*"))
        assert kept == [last_step(team) - 1, last_step(team)]
        resumed = hp.Checkpointer(run, group=group).resume(blank())
        assert (resumed.step, resumed.state["cursor"].value) == (last_step(team), [rank, last_step(team)])
        assert_holds(resumed.state, team, last_step(team))

        single = directory / f"single-{team[0]}"
        hp.save(single, {"weight": shard(weight(team, 50))}, group=group)
        hp.save_async(single, {"weight": shard(weight(team, 51))}, overwrite=True, group=group)
        assert_holds(hp.load(single, {"weight": shard(np.zeros_like(matrix))}, group=group), team, 51)

    in_turns(directory / "turns", rank, teams, train)
    for team in teams:
        loaded = hp.load(directory / f"run-{team[0]}", blank(), ignore=["cursor"])
        assert_holds(loaded, team, last_step(team))
