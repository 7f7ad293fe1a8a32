"""Runs contenders in turn, round after round, and records each one's time and peak memory."""

import ctypes
import gc
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import hyperpar as hp

WARMED_BYTES = 4 << 30  # more than any contender allocates


class Contender(ABC):
    operations: tuple[str, ...] = ("save", "load", "reshard", "stall")

    @abstractmethod
    def save(self, path: Path) -> None:
        """Returns once the data is durable."""

    @abstractmethod
    def load(self, path: Path, columns: bool) -> Any: ...

    def start_save(self, path: Path) -> Callable[[], object]:
        """Returns once the state may change; the result waits for the end."""
        raise NotImplementedError


class Floor(Contender):
    """This rank's bytes with no names and no checksums: write and fsync, read, and a memory copy."""

    def __init__(self, arrays: list[np.ndarray[Any, Any]], rank: int, new_buffers: bool = False) -> None:
        self._arrays, self._name, self._new_buffers = arrays, str(rank), new_buffers
        self._buffers = [_aligned_like(array) for array in arrays]
        self.start_save(Path())  # faults the buffers in

    def save(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        with open(path / self._name, "wb") as file:
            for array in self._arrays:
                file.write(array.data)
            file.flush()
            os.fsync(file.fileno())

    def load(self, path: Path, columns: bool) -> Any:
        buffers = [_aligned_like(array) for array in self._arrays] if self._new_buffers else self._buffers
        with open(path / self._name, "rb", buffering=0) as file:
            for buffer in buffers:
                file.readinto(buffer.data)
        return buffers

    def start_save(self, path: Path) -> Callable[[], object]:
        for buffer, array in zip(self._buffers, self._arrays, strict=True):
            buffer[...] = array
        return lambda: None


def _aligned_like(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """As a framework's tensors are. Reading into NumPy's own alignment is several times slower on some processors."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)


class Hyperpar(Contender):
    def __init__(self, state: Any, rows: Any, columns: Any) -> None:
        self._state, self._targets = state, (rows, columns)
        if columns is None:
            self.operations = ("save", "load", "stall")

    def save(self, path: Path) -> None:
        hp.save(path, self._state)

    def load(self, path: Path, columns: bool) -> Any:
        return hp.load(path, self._targets[columns])

    def start_save(self, path: Path) -> Callable[[], object]:
        return hp.save_async(path, self._state).result


def compete(contenders: Mapping[str, Contender], check: Callable[[Any], None], new_bytes: int = 0) -> None:
    """The whole of a job, whose arguments are WORKLOAD DIRECTORY ROUNDS CONTENDER.... Prints a JSON line per result.

    `check` gets what a load returned. `new_bytes` is what a load must allocate, and is not counted as extra memory.
    """
    platform, directory, rounds = hp.get_platform(), Path(sys.argv[2]), int(sys.argv[3])
    names = [name for name in contenders if name in sys.argv[4:]]
    for number in range(rounds + 1):  # round 0 warms up, and shows the memory of a first call
        order = names[number % len(names) :] + names[: number % len(names)]
        for name in order:
            for operation, run in _operations(contenders[name], directory / name, number):
                gc.collect()
                warm_free_memory(WARMED_BYTES // platform.get_world_size())
                resident = reset_peak()
                platform.barrier()
                began = time.perf_counter()
                result = run()
                seconds = time.perf_counter() - began
                if callable(result) and operation == "stall":
                    result()
                is_load = result is not None and operation != "stall"
                extra = status("VmHWM") - resident - (new_bytes if is_load else 0)
                if is_load and name != "floor" and number == 0:
                    check(result)
                del result
                seconds, extra = map(max, zip(*platform.all_gather_object((seconds, extra)), strict=True))
                if platform.get_rank() == 0:
                    row = {"round": number, "contender": name, "operation": operation}
                    print(json.dumps(row | {"seconds": seconds, "extra_bytes": extra}), flush=True)
            if platform.get_rank() == 0:
                shutil.rmtree(directory / name)
                os.sync()
            platform.barrier()


def _operations(contender: Contender, folder: Path, number: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"saved{number}"
    yield "save", lambda: contender.save(path)
    yield "load", lambda: contender.load(path, False)
    if "reshard" in contender.operations:
        yield "reshard", lambda: contender.load(path, True)
    _evict(path)
    yield "cold load", lambda: contender.load(path, False)
    if "stall" in contender.operations:
        yield "stall", lambda: contender.start_save(folder / f"background{number}")


def _evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_free_memory(nbytes: int) -> None:
    """Touches free memory, and frees it again, so that the next operation is given pages that are ready.

    A virtual machine may hand free pages back to its host within seconds. Touching those takes 40 times as long, and
    which contender had to do it would be a matter of luck.
    """
    with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def peak_of_command(*arguments: object) -> int:
    """Runs `hyperpar` with these arguments, and returns its peak resident bytes."""
    command = [sys.executable, "-m", "hyperpar", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss * 1024


def reset_peak() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide an allocation
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
