"""Checks, from inside a job of four ranks, that a group needs only its own members."""

import time
from pathlib import Path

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
