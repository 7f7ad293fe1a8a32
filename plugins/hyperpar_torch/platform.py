"""The `Platform` for PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Shape
from hyperpar.platform import Branch, Group, Launch, OptimizerView, Platform, ProcessGroups, TensorView
from hyperpar_torch import dtensors, internals, modules, optimizers, tensors
from hyperpar_torch.runtime import Runtime


class TorchPlatform(Platform):
    name = "torch"
    restarts_in_process = True

    def __init__(self) -> None:
        self._runtime = Runtime()

    def start(self, launch: Launch, timeout: float) -> None:
        self._runtime.start(launch, timeout)

    def stop(self) -> None:
        self._runtime.stop()

    def abandon(self) -> None:
        self._runtime.abandon()

    def may_fork(self) -> bool:
        return self.membership() is None and not internals.fork_would_lose_cuda()

    def after_fork(self) -> None:
        torch.default_generator.seed()

    def membership(self) -> tuple[int, int] | None:
        return self._runtime.membership()

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        return self._runtime.all_gather_bytes(data, group)

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        return self._runtime.build_groups(config.resolve(self.get_world_size()))

    def named_parameters(self, model: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(model, torch.nn.Module):
            raise InvalidValueError(f"expected a torch.nn.Module, found a {type(model).__name__}")
        return modules.named_parameters(model)

    def view_tensor(self, value: Any) -> TensorView | None:
        if not isinstance(value, torch.Tensor):
            return None
        return dtensors.view(value) if internals.is_dtensor(value) else tensors.view(value)

    def expand(self, value: Any) -> Branch | None:
        if isinstance(value, torch.Generator):
            return Branch({"state": value.get_state()}, lambda loaded: value.set_state(loaded["state"]))
        return modules.expand(value) if isinstance(value, torch.nn.Module) else None

    def view_optimizer(self, value: Any) -> OptimizerView | None:
        return optimizers.view(value, self.view_tensor) if isinstance(value, torch.optim.Optimizer) else None

    def new_tensor(self, shape: Shape, dtype: str) -> torch.Tensor:
        native = getattr(torch, dtypes.canonical(dtype), None)
        if native is None:
            raise InvalidValueError(f"PyTorch {torch.__version__} has no dtype {dtype}; upgrade it")
        return torch.empty(shape, dtype=native, device="cpu")

    def devices(self) -> list[str]:
        count = torch.cuda.device_count()
        return ["cpu", *(f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in range(count))]
