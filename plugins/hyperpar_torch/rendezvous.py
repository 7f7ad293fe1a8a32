"""Finds the key-value store through which the ranks connect, and a part of it that no earlier attempt has used."""

# PyTorch documents its stores, but does not export them to type checkers.
# mypy: disable-error-code="attr-defined, name-defined"

import os
import socket
import time
import uuid
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from hyperpar.errors import PlatformError, name_ranks
from hyperpar.platform import Launch
from hyperpar.platform.addresses import is_loopback

_POLL_SECONDS = 0.003


def is_on_one_host(launch: Launch) -> bool:
    return launch.world_size in (1, launch.local_world_size) or is_loopback(_address(launch)[0])


def open_store(launch: Launch, timeout: timedelta) -> dist.Store:
    if launch.world_size == 1:
        return dist.HashStore()
    host, port = _address(launch)
    if not _agent_has_store(launch):
        if is_on_one_host(launch) and (host == "localhost" or not is_loopback(host)):
            host = "127.0.0.1"
        if launch.rank == 0:
            serve(host, port, os.getpid())
    shared = dist.PrefixStore("hyperpar", dist.TCPStore(host, port, is_master=False, timeout=timeout))
    attempt = _announce_attempt(shared, launch, timeout) if launch.rank == 0 else _learn_attempt(shared, launch)
    return dist.PrefixStore(attempt, shared)


def _agent_has_store(launch: Launch) -> bool:
    return launch.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _address(launch: Launch) -> tuple[str, int]:
    # Whoever sets torchrun's variables means their port for PyTorch's store.
    return launch.rendezvous() if launch.launcher == "torchrun" else launch.free_rendezvous()


@cache
def serve(host: str, port: int, process: int) -> dist.TCPStore:
    """Kept for the life of the process, so that a rank that starts again early never meets a closing server."""
    descriptor = None
    try:
        if is_loopback(host):  # left to itself, TCPStore listens on every interface
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            descriptor = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN).detach()
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor
        )
    except (OSError, dist.DistError) as error:
        raise PlatformError(
            f"rank 0 cannot listen on {host}:{port} ({error}); set MASTER_PORT to a free port"
        ) from error


def _announce_attempt(store: dist.Store, launch: Launch, timeout: timedelta) -> str:
    """Answers each rank's latest request with a new name.

    torchrun's restart count would not do as the name: each node keeps its own, and a resize does not raise it.
    """
    attempt, waiting = uuid.uuid4().hex, list(range(1, launch.world_size))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{attempt}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise PlatformError(
                f"{name_ranks(waiting)} of {launch.world_size} did not join within {timeout.total_seconds():g} s; "
                "check that every rank started and calls hyperpar.init"
            )
        for rank in waiting:
            if store.check([f"request/{rank}"]):
                store.set(f"answer/{store.get(f'request/{rank}').decode()}", attempt)
        time.sleep(_POLL_SECONDS)
    return attempt


def _learn_attempt(store: dist.Store, launch: Launch) -> str:
    request = uuid.uuid4().hex
    store.set(f"request/{launch.rank}", request)
    attempt: str = store.get(f"answer/{request}").decode()
    store.set(f"{attempt}/joined/{launch.rank}", "")
    return attempt
