"""Any fsspec driver, through the calls that they all have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hyperpar.errors import HyperparError, NotFoundError
from hyperpar.storage import retries
from hyperpar.storage.base import RangeReader, Write
from hyperpar.storage.remote import RemoteFile, RemoteStorage, Result, check_length
from hyperpar.storage.upload import part_bytes

# Drivers differ in which of these they report.
_VERSION_FIELDS = ("size", "etag", "ETag", "generation", "mtime", "last_modified", "created")
_ATTEMPTS_OVER_A_RETRYING_DRIVER = 2


class GenericStorage(RemoteStorage):
    def kind(self) -> str | None:
        with suppress(NotFoundError):
            return "directory" if self.request("look at", "", lambda: self._info(""))["type"] == "directory" else "file"
        return None

    def names(self) -> list[str]:
        def listing() -> list[str]:
            self._driver.invalidate_cache()
            root = self._inside("").strip("/")
            paths = {path.strip("/") for path in self._driver.ls(self._inside(""), detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {root})

        with suppress(NotFoundError):
            return self.request("list", "", listing)
        return []

    def open(self, name: str) -> RangeReader:
        opened = self.request("open", name, lambda: self._info(name))

        def fetch(offset: int, buffer: memoryview) -> bool:
            data = self._driver.cat_file(self._inside(name), start=offset, end=offset + len(buffer))
            self.traffic.add(1)
            now = self._info(name)
            if any(now.get(field) != opened.get(field) for field in _VERSION_FIELDS):
                return False
            check_length(len(data), len(buffer))
            buffer[:] = data
            return True

        return RemoteFile(self, name, opened["size"] or 0, fetch)

    def make(self) -> None:
        if self.kind() == "file":
            raise self._not_a_directory()
        self.request("create", "", lambda: self._driver.makedirs(self._inside(""), exist_ok=True))

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        def start() -> Any:
            return self._driver.open(self._inside(name), "wb", block_size=part_bytes(size))

        def once(step: Callable[[], Result]) -> Result:
            """A buffered file that has failed is in an unknown state, so only its driver can retry."""
            try:
                return step()
            except Exception as error:
                raise self._failure("write", name, error) from None

        self._refuse_existing(name)
        file = self.request("write", name, start)
        try:
            yield lambda data: once(lambda: file.write(data))
            once(file.close)
        except BaseException:
            for step in (lambda: file.discard(), file.close, lambda: self.delete([name])):
                with suppress(Exception):
                    step()
            raise
        self.traffic.add(0, bytes_written=size)

    def publish(self, name: str, data: bytes, *, replace: bool = True) -> None:
        attempts = 0

        def put() -> None:
            nonlocal attempts
            attempts += 1
            try:
                self._driver.pipe_file(self._inside(name), data, mode="overwrite" if replace else "create")
            except FileExistsError:
                self._driver.invalidate_cache()
                if attempts == 1 or self._driver.cat_file(self._inside(name)) != data:
                    raise

        if not replace:
            self._refuse_existing(name)  # not every driver honours the mode
        self.request("write", name, put)
        self.traffic.add(0, bytes_written=len(data))

    def remove_if_empty(self) -> None:
        with suppress(HyperparError):
            # Some drivers would take the removal of a top-level directory as that of the bucket.
            if not self.names() and "/" in self._inside("").strip("/"):
                self.request("remove", "", lambda: self._driver.rmdir(self._inside("")))

    def _refuse_existing(self, name: str) -> None:
        if self.size(name) is not None:
            raise self._failure("write", name, FileExistsError())

    def _info(self, name: str) -> Any:
        self._driver.invalidate_cache()
        return self._driver.info(self._inside(name))

    def _remove(self, name: str) -> object:
        return self._driver.rm_file(self._inside(name))

    def _attempts(self) -> int:
        retrying = any(getattr(driver, "retries", 0) for driver, _ in self._connections.values())
        return _ATTEMPTS_OVER_A_RETRYING_DRIVER if retrying else retries.ATTEMPTS
