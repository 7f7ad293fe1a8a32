"""Starts and stops `jax.distributed` for a launcher's job."""

import glob
import math
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack

import jax
import jax.extend.backend

from hyperpar.errors import PlatformError
from hyperpar.platform import Launch
from hyperpar.platform.addresses import is_loopback
from hyperpar_jax import internals

_POLL_SECONDS = 0.01
_CONNECT_SECONDS = 5.0


def join(launch: Launch, timeout: float) -> ExitStack:
    """Connects the job's processes. Closing the result disconnects them."""
    if internals.backend_is_started():
        raise PlatformError(
            f"cannot join the job as rank {launch.rank} of {launch.world_size}: JAX has already started its backend "
            "as a single process. Call hyperpar.init('jax') before creating any array, and before jax.devices() or "
            "jax.process_index(); look for arrays made at import time too"
        )
    host, port = launch.free_rendezvous()
    host = host.strip("[]")
    if host == "localhost" or (launch.local_world_size == launch.world_size and not is_loopback(host)):
        host = "127.0.0.1"
    local = is_loopback(host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if launch.rank == 0:
        _check_port_is_free(host if local else "", port)
    else:
        _wait_for_listener(host, port, timeout)
    with ExitStack() as started:
        started.callback(_leave)
        jax.distributed.initialize(
            address,
            launch.world_size,
            launch.rank,
            local_device_ids=_own_gpus(launch),
            cluster_detection_method="deactivate",
            initialization_timeout=math.ceil(timeout),
            coordinator_bind_address=address if local else None,
        )
        if local:
            started.callback(internals.bind_cpu_collectives(host))
        return started.pop_all()


def share_of_gpus(launch: Launch, visible: int, environment: Mapping[str, str]) -> list[int] | None:
    """Which of the `visible` GPUs this process takes; None for all of them."""
    if environment.get("SLURM_GPUS_PER_TASK") or "gpu" in environment.get("SLURM_TRES_PER_TASK", ""):
        return None  # Slurm shows each task only its own
    neighbours = launch.local_world_size or visible  # if unknown, one process per GPU, as JAX itself assumes
    if neighbours <= 1 or visible < neighbours or launch.local_rank >= neighbours:
        return None
    each = visible // neighbours
    return list(range(launch.local_rank * each, (launch.local_rank + 1) * each))


def _own_gpus(launch: Launch) -> list[int] | None:
    settings = [jax.config.values.get(f"jax_{vendor}_visible_devices", "all") for vendor in ("cuda", "rocm")]
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or settings != ["all", "all"]:
        return None  # the user has chosen
    return share_of_gpus(launch, _count_visible_gpus(), os.environ)


def _count_visible_gpus() -> int:
    """Without loading a driver, which would fix the choice of devices."""
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if variable in os.environ:
            return len([item for item in os.environ[variable].split(",") if item.strip()])
    return len(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/sys/bus/pci/drivers/amdgpu/*:*"))


def _leave() -> None:
    jax.distributed.shutdown()  # type: ignore[no-untyped-call]
    internals.forget_coordinated_place()
    jax.extend.backend.clear_backends()  # type: ignore[no-untyped-call]


def _check_port_is_free(host: str, port: int) -> None:
    """JAX would crash the process, or share the port with another job's coordinator."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise PlatformError(
            f"rank 0 cannot listen on port {port} for JAX's coordinator ({error.strerror}); choose another MASTER_PORT"
        ) from error


def _wait_for_listener(host: str, port: int, timeout: float) -> None:
    """JAX's client backs off for a second if it is early, and aborts the process if nobody ever listens."""
    began = time.monotonic()
    while True:
        try:
            with socket.create_connection((host, port), min(timeout, _CONNECT_SECONDS)) as probe:
                if probe.getsockname() != probe.getpeername():  # TCP can connect a port to itself
                    return
        except OSError as error:
            if time.monotonic() - began > timeout:
                raise PlatformError(
                    f"JAX's coordinator did not answer at {host}:{port} within {timeout:g} s ({error}); "
                    "check that rank 0 is running, and MASTER_ADDR and MASTER_PORT"
                ) from error
        time.sleep(min(1.0, max(_POLL_SECONDS, (time.monotonic() - began) / 50)))
