"""Files and pipes that a supervisor makes for its workers, which open them by path. They need no room on any disk."""

import ctypes
import os
import resource
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

_MFD_CLOEXEC = 1
_PR_GET_DUMPABLE = 3
_SPARE_DESCRIPTORS = 64
# Holding both ends of a pipe means that it never reads as ended, and that opening it to write never waits.
_PIPE_FLAGS = os.O_RDWR | os.O_NONBLOCK


class SharedFiles:
    """Keeps files in memory, where other processes reach them through `/proc`, or else in a temporary directory.

    Args:
        prefer_disk: Whether to try the temporary directory first. It suits a worker that may enter a container, from
            which the supervisor's part of `/proc` cannot be seen.
    """

    def __init__(self, prefer_disk: bool = False) -> None:
        self._prefer_disk = prefer_disk or not _is_proc_open_to_children()
        self._cleanup = ExitStack()
        self._directory: str | None = None

    def new_file(self, name: str, size: int = 0) -> str:
        """Returns the path of a new file of `size` zeros.

        They are written out, because storing to a mapped hole on a full disk kills a process with SIGBUS.

        Raises:
            OSError: If neither memory nor the disk will take it.
        """
        first_choice, second_choice = self._file_in_memory, self._file_on_disk
        if self._prefer_disk:
            first_choice, second_choice = second_choice, first_choice
        try:
            path = first_choice(name)
            Path(path).write_bytes(bytes(size))
        except OSError:
            path = second_choice(name)
            Path(path).write_bytes(bytes(size))
        return path

    def new_pipe(self, name: str) -> tuple[str, int]:
        """Returns the path at which to write to a new pipe, and a descriptor that reads it without waiting."""
        if self._prefer_disk:
            path = self._file_on_disk(name)
            os.mkfifo(path, 0o600)
            return path, self._keep(os.open(path, _PIPE_FLAGS))
        reader, writer = os.pipe()
        try:
            descriptor = self._keep(os.open(_path_of(reader), _PIPE_FLAGS))
        finally:
            os.close(reader)
            os.close(writer)
        return _path_of(descriptor), descriptor

    def close(self) -> None:
        """Removes them all."""
        self._cleanup.close()

    def _file_in_memory(self, name: str) -> str:
        # Some builds of Python, conda's among them, lack `os.memfd_create` on systems that have the call.
        create = getattr(ctypes.CDLL(None), "memfd_create", None)
        descriptor = -1 if create is None else create(f"hyperpar-{name}".encode(), _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError("cannot create a file in memory")
        return _path_of(self._keep(descriptor))

    def _file_on_disk(self, name: str) -> str:
        if self._directory is None:
            directory = tempfile.TemporaryDirectory(prefix="hyperpar-attempt-", ignore_cleanup_errors=True)
            self._directory = self._cleanup.enter_context(directory)
        return os.path.join(self._directory, name)

    def _keep(self, descriptor: int) -> int:
        self._cleanup.callback(os.close, descriptor)
        _allow_descriptors(descriptor + _SPARE_DESCRIPTORS)
        return descriptor


def _path_of(descriptor: int) -> str:
    # `/proc` may belong to another PID namespace than `os.getpid()` does.
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def _is_proc_open_to_children() -> bool:
    """The kernel closes it if the interpreter has privileges of its own, as after `setcap`."""
    return bool(ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE) == 1)


def _allow_descriptors(count: int) -> None:
    """Each worker takes several, so a large node can need more than the usual soft limit of 1,024."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < count:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard_limit), hard_limit))
