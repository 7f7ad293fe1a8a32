"""Starts and stops MindSpore's communication: HCCL on Ascend, MCCL on CPU."""

import atexit
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import mindspore as ms
from mindspore import communication
from mindspore.mint import distributed

from hyperpar.errors import PlatformError
from hyperpar.platform import Launch
from hyperpar.platform.addresses import is_loopback
from hyperpar_mindspore import internals, job_variables, priorities

_LOOPBACK = "127.0.0.1"
_LONGEST_TIMEOUT = 1_000_000  # MindSpore keeps some timeouts as 32-bit milliseconds
_HCCL_CONNECT_SECONDS = (120, 7200)


def device_target() -> str:
    return str(ms.get_context("device_target"))


def is_communicating() -> bool:
    return internals.communication_was_initialised() and bool(distributed.is_initialized())


class Runtime:
    def __init__(self) -> None:
        self._alone = False
        self._attempted = False
        self._owned = False
        self._has_left = False
        self._scheduler: subprocess.Popen[bytes] | None = None

    def membership(self) -> tuple[int, int] | None:
        if self._has_left or not is_communicating():
            return (0, 1) if self._alone else None
        if os.environ.get("MS_ROLE") == "MS_SCHED":  # MindSpore would call it rank 0 of 1
            return None
        return communication.get_rank(), communication.get_group_size()

    def start(self, launch: Launch, timeout: float) -> None:
        if launch.is_scheduler:
            if not internals.communication_was_initialised():
                _set_timeouts(timeout)
                communication.init()
            raise SystemExit(0)  # the scheduler serves until all ranks have left, while the interpreter exits
        if launch.world_size == 1 and launch.launcher != "msrun":  # msrun's scheduler waits even for a lone rank
            self._alone = True
            return
        if self._attempted or internals.communication_was_initialised():
            raise PlatformError(
                "MindSpore can initialise communication only once in a process, and this one has already done so "
                "or tried to; start a new process"
            )
        _set_timeouts(timeout)
        if launch.launcher != "msrun":
            self._stand_in_for_msrun(launch)
        if is_loopback(os.environ.get("MS_SCHED_HOST", "")):
            os.environ.setdefault("MS_WORKER_IP", _LOOPBACK)
        self._attempted = True
        self._join(launch)

    def stop(self) -> None:
        """MindSpore ends its communication at exit. Ending it sooner can crash that, and it could not start again."""
        self._alone = False
        self._has_left |= self._owned
        self._owned = False

    def _stand_in_for_msrun(self, launch: Launch) -> None:
        has_scheduler = os.environ.get("MS_ROLE") == "MS_WORKER"  # as under `hyperpar run`
        host, port = launch.rendezvous() if has_scheduler else launch.free_rendezvous()
        if has_scheduler and os.environ.get("MS_WORKER_NUM") != str(launch.world_size):  # it also waits for spares
            has_scheduler, port = False, int(os.environ.get("HYPERPAR_PORT") or port + 1)
        job = job_variables(replace(launch, host=_scheduler_address(host, launch), port=port))
        if launch.rank == 0 and not has_scheduler:
            _check_can_listen(job["MS_SCHED_HOST"], port)
            self._scheduler = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("scheduler.py")), str(os.getpid())],
                env={"GLOG_v": "3", **os.environ, **job, "MS_ROLE": "MS_SCHED", "MS_NODE_ID": "scheduler"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        os.environ.update(job)
        if device_target() == "Ascend" and "DEVICE_ID" not in os.environ:
            with suppress(RuntimeError):  # the user has already chosen a device
                ms.set_device("Ascend", launch.local_rank)

    def _join(self, launch: Launch) -> None:
        try:
            with priorities.giving_way():
                communication.init()  # picks the library that suits the device target
        except RuntimeError as error:
            raise PlatformError(
                f"rank {launch.rank} of {launch.world_size} could not join MindSpore's scheduler at "
                f"{os.environ.get('MS_SCHED_HOST')}:{os.environ.get('MS_SCHED_PORT')}; check that every rank started "
                f"and can reach it. MindSpore said: {error}"
            ) from error
        self._owned = True
        atexit.register(priorities.give_way)  # runs before MindSpore's own exit handler
        found = self.membership()
        # msrun without --node_rank leaves the numbering to the scheduler.
        if "MS_NODE_ID" in os.environ and found != (launch.rank, launch.world_size):
            raise PlatformError(
                f"the launcher ({launch.launcher}) made this process rank {launch.rank} of {launch.world_size}, but "
                f"MindSpore's (rank, size) is {found}; unset RANK_TABLE_FILE, or make it agree with the launcher"
            )


def _set_timeouts(timeout: float) -> None:
    seconds = max(1, math.ceil(min(timeout, _LONGEST_TIMEOUT)))
    os.environ.setdefault("MS_TOPO_TIMEOUT", str(seconds))
    # A peer that is slower than this corrupts MCCL's stream, so it is never lowered.
    current = os.environ.get("MS_CPU_COMM_OP_TIMEOUT", "")
    os.environ["MS_CPU_COMM_OP_TIMEOUT"] = str(max(seconds, int(current) if current.isdecimal() else 30))
    if device_target() == "Ascend":
        shortest, longest = _HCCL_CONNECT_SECONDS
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, shortest), longest)))
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(seconds))


def _scheduler_address(host: str, launch: Launch) -> str:
    if launch.local_world_size == launch.world_size:
        return _LOOPBACK
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise PlatformError(f"MindSpore needs an IPv4 address for {host!r} ({error}); set MASTER_ADDR") from error


def _check_can_listen(address: str, port: int) -> None:
    """Otherwise the ranks would wait out the timeout, talking to whatever has the port."""
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        raise PlatformError(
            f"MindSpore's scheduler cannot listen on {address}:{port} ({error}); choose another MASTER_PORT"
        ) from error
