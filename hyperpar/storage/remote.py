"""What all stores behind fsspec share: a driver for each process, requests that are retried, and open files."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from hyperpar.errors import AlreadyExistsError, DamagedError, HyperparError, NotFoundError, StorageError
from hyperpar.storage import drivers, retries
from hyperpar.storage.base import RangeReader, Storage
from hyperpar.storage.threads import map_concurrently
from hyperpar.storage.urls import hide_secrets

Result = TypeVar("Result")


class RemoteStorage(Storage):
    remote = True

    def __init__(self, url: str) -> None:
        drivers.driver_class(url)
        self._url = url if url.endswith("://") else url.rstrip("/")
        self.location = hide_secrets(self._url)
        self._connections: dict[int, tuple[Any, str]] = {}

    def child(self, name: str) -> Storage:
        child = type(self)(f"{self._url}{name}" if self._url.endswith("/") else f"{self._url}/{name}")
        child.traffic = self.traffic
        return child

    def size(self, name: str) -> int | None:
        with suppress(NotFoundError):
            return self.open(name).size
        return None

    def delete(self, names: list[str]) -> None:
        def remove(name: str) -> None:
            with suppress(NotFoundError):
                self.request("remove", name, lambda: self._remove(name))

        map_concurrently(remove, names)

    def request(self, action: str, name: str, attempt: Callable[[], Result]) -> Result:
        """Calls `attempt` until it succeeds or fails for good. An empty name stands for the directory."""
        failures = 0
        while True:
            self.traffic.add(1)
            try:
                return attempt()
            except HyperparError:
                raise
            except Exception as error:
                failures += 1
                if not retries.is_transient(error) or failures >= self._attempts():
                    # Not chained: a traceback would print the driver's message, secrets and all.
                    raise self._failure(action, name, error, failures) from None
            time.sleep(retries.delay(failures))

    def _failure(self, action: str, name: str, error: Exception, failures: int = 1) -> HyperparError:
        start = f"cannot {action} {self.path(name) if name else self.location}"
        reason = hide_secrets(str(getattr(error, "strerror", None) or error) or type(error).__name__, self._url)
        status = retries.http_reply(error)[0]
        if retries.is_transient(error):
            return StorageError(f"{start} (attempts: {failures}): {reason}. Check the endpoint and the network")
        if isinstance(error, PermissionError) or status in (401, 403):
            return StorageError(f"{start}: {reason}. Check the credentials and what they allow")
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"{start}: it does not exist ({reason})")
        if isinstance(error, FileExistsError):
            return AlreadyExistsError(f"{start}: it already exists")
        return StorageError(f"{start}: {reason}")

    def _not_a_directory(self) -> StorageError:
        return StorageError(f"{self.location} is a file, but a checkpoint is a directory; choose another path")

    @property
    def _driver(self) -> Any:
        return self._connection()[0]

    def _inside(self, name: str) -> str:
        """A file's path as the driver spells it."""
        root = self._connection()[1]
        return f"{root.rstrip('/')}/{name}" if name else root

    def _connection(self) -> tuple[Any, str]:
        if (process := os.getpid()) not in self._connections:
            try:
                self._connections[process] = drivers.connect(self._url)
            except Exception as error:
                raise self._failure("open", "", error) from None
        return self._connections[process]

    def _attempts(self) -> int:
        return retries.ATTEMPTS

    @abstractmethod
    def _remove(self, name: str) -> object: ...


class RemoteFile(RangeReader):
    """`fetch` fills a buffer from an offset in one attempt, and says whether the object is still the one opened."""

    remote = True

    def __init__(self, storage: RemoteStorage, name: str, size: int, fetch: Callable[[int, memoryview], bool]) -> None:
        self.path, self.size = storage.path(name), size
        self._storage, self._name, self._fetch = storage, name, fetch

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise DamagedError(f"{self.path} is truncated: it ends at byte {self.size}, before its data does")
        if not buffer:
            return
        with suppress(NotFoundError):
            if self._storage.request("read", self._name, lambda: self._fetch(offset, buffer)):
                self._storage.traffic.add(0, len(buffer))
                return
        raise DamagedError(f"{self.path} was replaced, truncated or removed while it was being read")


def check_length(received: int, expected: int) -> None:
    if received != expected:
        raise ConnectionError(f"expected {expected} bytes in the reply, found {received}")
