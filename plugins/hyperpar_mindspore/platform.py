"""The MindSpore platform."""

import hashlib
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication
from mindspore.mint import distributed
from mindspore.parallel import Layout

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Shape
from hyperpar.platform import Branch, Group, Launch, OptimizerView, Platform, ProcessGroups, TensorView, gather_padded
from hyperpar_mindspore import cells, memory, objects, runtime
from hyperpar_mindspore.optimizers import MindSporeOptimizer
from hyperpar_mindspore.tensors import view_of


class MindSporePlatform(Platform):
    name = "mindspore"
    runs_scheduler = True

    def __init__(self) -> None:
        self._runtime = runtime.Runtime()
        self._group_names: dict[tuple[int, ...], str] = {}

    def start(self, launch: Launch, timeout: float) -> None:
        self._runtime.start(launch, timeout)

    def stop(self) -> None:
        self._runtime.stop()

    def may_fork(self) -> bool:
        """What importing starts on Ascend is not known."""
        return runtime.device_target() == "CPU" and not runtime.is_communicating()

    def membership(self) -> tuple[int, int] | None:
        return self._runtime.membership()

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        size = self.get_world_size(group)
        if size == 1:
            return [data]
        self._check_started()

        def gather_equal(row: Array) -> Array:
            # On CPU only the list form has a kernel. Tensor(row) copies, so the outputs share no memory.
            rows = [ms.Tensor(row) for _ in range(size)]
            distributed.all_gather(rows, ms.Tensor(row), group=None if group is None else group.native)
            return np.stack([received.asnumpy() for received in rows])

        return gather_padded(data, gather_equal)

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        resolved, rank = config.resolve(self.get_world_size()), self.get_rank()
        if self.get_world_size() > 1:
            self._check_started()
        axes = dict(resolved.mesh_axes())
        if reserved := {"None", "interleaved_parallel"}.intersection(axes):
            raise InvalidValueError(f"a MindSpore Layout reserves the axis name {min(reserved)!r}; rename that group")
        groups = {}
        for name in resolved.group_names():
            ranks = tuple(resolved.group_of(name, rank))
            groups[name] = Group(name, ranks, self._native_group(ranks))
        return ProcessGroups(resolved, groups, Layout(tuple(axes.values()), tuple(axes)))

    def named_parameters(self, model: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(model, ms.nn.Cell):
            raise InvalidValueError(f"expected a mindspore.nn.Cell, found a {type(model).__name__}")
        return cells.named_parameters(model)

    def view_tensor(self, value: Any) -> TensorView | None:
        return view_of(value, self.get_rank) if isinstance(value, ms.Tensor) else None

    def view_optimizer(self, value: Any) -> OptimizerView | None:
        return MindSporeOptimizer(value) if cells.is_optimizer(value) else None

    def expand(self, value: Any) -> Branch | None:
        if isinstance(value, ms.nn.Cell):
            return cells.expand(value, self.get_rank(), self.get_world_size())
        return objects.expand(value)

    def new_tensor(self, shape: Shape, dtype: str) -> Any:
        return memory.allocate(shape, dtype)

    def devices(self) -> list[str]:
        target = runtime.device_target()
        if target == "CPU":
            return ["cpu"]
        context = getattr(ms.device_context, target.lower())
        return [f"{target.lower()}:{index}" for index in range(context.device_count())]

    def _check_started(self) -> None:
        if not runtime.is_communicating():
            raise PlatformError("MindSpore's communication is not running; call hyperpar.init('mindspore') first")

    def _native_group(self, ranks: tuple[int, ...]) -> str | None:
        """Named after its members, so that equal groups share one communicator and different ones never clash."""
        if not runtime.is_communicating():
            return None
        if len(ranks) == self.get_world_size():
            return str(communication.GlobalComm.WORLD_COMM_GROUP)
        if ranks not in self._group_names:
            name = f"hyperpar_{hashlib.sha256(repr(ranks).encode()).hexdigest()[:24]}"
            communication.create_group(name, list(ranks))
            self._group_names[ranks] = name
        return self._group_names[ranks]
