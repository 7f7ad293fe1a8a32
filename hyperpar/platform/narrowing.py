"""Joins a job with only its first ranks, leaving the rest as spares."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hyperpar.platform.launchers import Launch


def narrowed(launch: Launch, world_size: int) -> Launch:
    """For a rank below `world_size`."""
    before_this_node = launch.rank - launch.local_rank
    local = launch.local_world_size and max(
        launch.local_rank + 1, min(launch.local_world_size, world_size - before_this_node)
    )
    return replace(launch, world_size=world_size, local_world_size=local)


def announce(launch: Launch) -> None:
    """For code that reads torchrun's variables itself."""
    if launch.launcher == "torchrun":
        os.environ["WORLD_SIZE"] = str(launch.world_size)
        if launch.local_world_size:
            os.environ["LOCAL_WORLD_SIZE"] = str(launch.local_world_size)


@contextmanager
def announced(launch: Launch, whole: Launch) -> Iterator[None]:
    announce(launch)
    try:
        yield
    finally:
        announce(whole)
