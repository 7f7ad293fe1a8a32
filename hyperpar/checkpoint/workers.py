"""Spreads a large read over the cores that this process has to itself."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from hyperpar.platform.launchers import detect_launch

_MAX_THREADS = 8
_MIN_ITEMS_PER_THREAD = 4


def spread(items: range, work: Callable[[range], None]) -> None:
    """Calls `work` on consecutive shares of `items`, and returns or raises only when none is still running."""
    count = len(items) // _MIN_ITEMS_PER_THREAD
    if count < 2 or (count := min(count, thread_count())) < 2:
        work(items)
        return
    shares = [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]
    others = [_pool().submit(work, share) for share in shares[1:]]
    try:
        work(shares[0])
    finally:
        wait(others)
    for other in others:
        other.result()


@cache
def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    neighbours = detect_launch().local_world_size or 1
    return max(1, min(_MAX_THREADS, cores, (os.cpu_count() or 1) // neighbours))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="hyperpar-read")


os.register_at_fork(after_in_child=lambda: (_pool.cache_clear(), thread_count.cache_clear()))  # type: ignore[func-returns-value]
