"""Threads for transfers. The standard executor will not do: it refuses work once the interpreter starts to exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

MAX_REQUESTS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


class Transfers(ThreadPoolExecutor):
    """Starts work in order, on threads that end when it runs out. A subclass because asyncio accepts nothing else."""

    def __init__(self, limit: int = MAX_REQUESTS) -> None:
        super().__init__(limit)
        self._free, self._guard = limit, threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        future: Future[Result] = Future()
        with self._guard:
            self._waiting.append((future, partial(function, *arguments, **options)))
            if not self._free:
                return future
            self._free -= 1
        try:
            threading.Thread(target=self._work, name="hyperpar-transfer", daemon=True).start()
        except RuntimeError:  # some Pythons start no thread during exit
            self._work()
        return future

    def _work(self) -> None:
        while True:
            with self._guard:
                if not self._waiting:
                    self._free += 1
                    return
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


def settle(futures: Iterable[Future[Any]]) -> None:
    """Cancels what has not started, and waits for the rest."""
    wait([future for future in futures if not future.cancel()])


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The first failure cancels the calls that have not started."""
    transfers = Transfers()
    futures = [transfers.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        settle(futures)
