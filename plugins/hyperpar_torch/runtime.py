"""Starts, adopts and stops `torch.distributed`, and builds groups on it."""

import atexit
import gc
import os
import sys
import time
import weakref
from datetime import timedelta
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.platform import Group, Launch, ProcessGroups, gather_padded, gloo
from hyperpar_torch import internals, rendezvous

Partition = tuple[tuple[int, ...], ...]
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_GLOO_DRAIN_SECONDS = 0.1


class Runtime:
    def __init__(self) -> None:
        self._started: weakref.ref[dist.ProcessGroup] | None = None
        self._timeout: timedelta | None = None
        self._process = os.getpid()
        self._variables_set: list[str] = []
        self._has_gathered = False
        # For groups that cannot carry CPU tensors, a gloo group of the same ranks.
        self._twins: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
        atexit.register(self._stop_at_exit)

    def membership(self) -> tuple[int, int] | None:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None

    def start(self, launch: Launch, timeout: float) -> None:
        backend, self._timeout, self._process = _select_backend(launch), timedelta(seconds=timeout), os.getpid()
        if rendezvous.is_on_one_host(launch):  # every later group reads these too, so they stay until `stop`
            unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
            os.environ.update(dict.fromkeys(unset, _LOOPBACK_INTERFACE))
            self._variables_set += unset
        try:
            store = rendezvous.open_store(launch, self._timeout)
            dist.init_process_group(
                backend, store=store, rank=launch.rank, world_size=launch.world_size, timeout=self._timeout
            )
            self._started = weakref.ref(_world())
            self._wait_for_all()
        except RuntimeError as error:
            self.stop()
            if isinstance(error, PlatformError):
                raise
            raise PlatformError(
                f"rank {launch.rank} of {launch.world_size} ({launch.launcher}) could not join the job: {error}\n"
                "Check that every rank started and can reach rank 0 at MASTER_ADDR and MASTER_PORT"
            ) from error

    def stop(self) -> None:
        if self._owns_world():
            dist.destroy_process_group()
        self._started = self._timeout = None
        while self._variables_set:
            os.environ.pop(self._variables_set.pop(), None)

    def abandon(self) -> None:
        if dist.is_initialized():
            gloo.break_connections()
            internals.abort_process_groups()
        self.stop()
        internals.forget_meshes()
        gc.collect()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.empty_cache()

    def _owns_world(self) -> bool:
        """False once the user has replaced our group with their own."""
        return self._started is not None and dist.is_initialized() and self._started() is dist.group.WORLD

    def _stop_at_exit(self) -> None:
        if self._owns_world() and self._process == os.getpid():
            crashed = hasattr(sys, "last_value")
            if not crashed or _mesh_device_type() == "cpu":  # NCCL would wait for peers that may be stuck
                self.stop()
        if self._has_gathered:
            # Gloo's threads need the GIL to drop a finished collective's tensors, and abort the process if the
            # interpreter is already shutting down. A mesh that outlives the job keeps them from being joined.
            time.sleep(_GLOO_DRAIN_SECONDS)

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        if group is None and self.membership() is None:
            return [data]
        carrier = self._carrier(_world() if group is None else group.native)
        self._has_gathered = True

        def gather_equal(part: Array) -> Array:
            rows = torch.empty((carrier.size(), part.size), dtype=torch.uint8, device="cpu")
            dist.all_gather(list(rows), torch.from_numpy(part), group=carrier)
            return rows.numpy()

        try:
            return gather_padded(data, gather_equal)
        except RuntimeError as error:
            raise PlatformError(f"another rank has died, or did not make the same call in time: {error}") from error

    def _carrier(self, native: object) -> dist.ProcessGroup:
        """A group that gathers in host memory, so that no GPU stream is involved."""
        if not isinstance(native, dist.ProcessGroup):
            raise PlatformError(f"expected a group from the torch platform's build_groups, found one of {native!r}")
        if _carries_cpu_tensors(native):
            return native
        if native is _world() and native not in self._twins:
            self._twins[native] = self._new_group((tuple(range(native.size())),), "gloo")
        if native not in self._twins:
            raise PlatformError("this group cannot carry CPU tensors; take one from platform.build_groups(config)")
        return self._twins[native]

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        world = _world()
        natives: dict[Partition, dist.ProcessGroup] = {(tuple(range(world.size())),): world}
        groups = {}
        for name in config.group_names():
            partition = tuple(map(tuple, config.rank_groups(name)))
            if partition not in natives:
                native = natives[partition] = self._new_group(partition)
                if not _carries_cpu_tensors(native):
                    self._twins[native] = self._new_group(partition, "gloo")
            groups[name] = Group(name, tuple(config.group_of(name, world.rank())), natives[partition])
        axes = dict(config.mesh_axes())
        ranks = torch.arange(prod(axes.values()), device="cpu").reshape(tuple(axes.values()))
        leaves = [groups[name].native for name in axes]
        mesh = DeviceMesh.from_group(leaves, _mesh_device_type(), ranks, mesh_dim_names=tuple(axes))
        self._wait_for_all()
        return ProcessGroups(config, groups, mesh)

    def _new_group(self, partition: Partition, backend: str | None = None) -> dist.ProcessGroup:
        """Every rank creates every group of the partition, and keeps its own."""
        created = [dist.new_group(list(ranks), self._timeout, backend) for ranks in partition]
        own: dist.ProcessGroup = next(
            g for g, ranks in zip(created, partition, strict=True) if dist.get_rank() in ranks
        )
        return own

    def _wait_for_all(self) -> None:
        """Rank 0 may hold the store, so it must not leave while others are still connecting."""
        self.all_gather_bytes(b"", None)


def _world() -> dist.ProcessGroup:
    if dist.group.WORLD is None:
        raise PlatformError("torch.distributed is not running; call hyperpar.init('torch') first")
    return dist.group.WORLD


def _select_backend(launch: Launch) -> str:
    """Also makes this rank's GPU the current one."""
    if not dist.is_available():
        raise PlatformError("this build of PyTorch has no torch.distributed; install one that has")
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return "gloo"
    count = torch.cuda.device_count()
    if launch.world_size > 1 and count > 1:  # with one visible, the launcher has chosen already
        if launch.local_rank >= count:
            raise PlatformError(
                f"local rank {launch.local_rank} needs a GPU of its own, but {count} are visible; "
                f"start at most {count} processes per node, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU"
            )
        torch.cuda.set_device(launch.local_rank)
    return "cpu:gloo,cuda:nccl"


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    return "cpu" in _backends(group)


def _mesh_device_type() -> str:
    backends = _backends(_world())
    return next((device for device, backend in backends.items() if backend not in ("gloo", backends.get("cpu"))), "cpu")
