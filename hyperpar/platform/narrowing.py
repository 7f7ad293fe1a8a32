"""Joins a job with only its first ranks, leaving the rest as spares."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hyperpar.launchers import Launch
from hyperpar.launchers.torchrun import export_sizes


def narrowed(launch: Launch, world_size: int) -> Launch:
    """Works out a rank's place in a job that consists of the first ranks only.

    Args:
        launch: The rank's place in the whole job. Its rank is below `world_size`.
        world_size: How many ranks take part.

    Returns:
        The launch with the smaller world size, and without the spares of this node.
    """
    if not launch.local_world_size:
        return replace(launch, world_size=world_size)

    ranks_before_this_node = launch.rank - launch.local_rank
    ranks_on_this_node = min(launch.local_world_size, world_size - ranks_before_this_node)
    local_world_size = max(launch.local_rank + 1, ranks_on_this_node)
    return replace(launch, world_size=world_size, local_world_size=local_world_size)


def announce(launch: Launch) -> None:
    """Puts a job's sizes into the environment, for code that reads the launcher's variables itself.

    Args:
        launch: The place to announce.
    """
    export_sizes(launch)


@contextmanager
def announced(launch: Launch, whole: Launch) -> Iterator[None]:
    """Announces a narrowed job for the length of a `with` block.

    Args:
        launch: The place to announce within the block.
        whole: The place to announce after it.

    Yields:
        Nothing.
    """
    announce(launch)
    try:
        yield
    finally:
        announce(whole)
