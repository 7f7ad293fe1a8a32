"""Everything hyperpar needs to know about the toy framework."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import toyframe

from hyperpar import dtypes
from hyperpar.errors import PlatformError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Box, Shape
from hyperpar.platform import Branch, Fill, Group, Launch, Platform, ProcessGroups, TensorView


class ToyView(TensorView):
    def __init__(self, tensor: toyframe.Tensor) -> None:
        self._tensor = tensor
        self.shape, self.dtype = tensor.data.shape, dtypes.canonical(tensor.data.dtype)
        self.boxes = (Box.whole(self.shape),)
        self.identity = id(tensor)

    def read(self, box: Box) -> dtypes.Array:
        return np.asarray(self._tensor.data[box.slices()])

    def load(self, fill: Fill) -> toyframe.Tensor:
        fill(self.boxes[0], self._tensor.data)
        return self._tensor


class ToyPlatform(Platform):
    name = "toy"
    _runtime: toyframe.Runtime | None = None

    def start(self, launch: Launch, timeout: float) -> None:
        if launch.world_size == 1:
            return
        if "TOY_FOLDER" not in os.environ:
            raise PlatformError("the toy framework's ranks talk through files; set TOY_FOLDER to an empty folder")
        self._runtime = toyframe.Runtime(Path(os.environ["TOY_FOLDER"]), launch.rank, launch.world_size, timeout)

    def stop(self) -> None:
        self._runtime = None

    def membership(self) -> tuple[int, int] | None:
        return (self._runtime.rank, self._runtime.size) if self._runtime else None

    def all_gather_bytes(self, data: bytes, group: Group | None) -> list[bytes]:
        if self._runtime is None:
            return [data]
        return self._runtime.all_gather(data, group.ranks if group else tuple(range(self._runtime.size)))

    def build_groups(self, config: ProcessGroupConfig) -> ProcessGroups:
        tree, rank = config.resolve(self.get_world_size()), self.get_rank()
        return ProcessGroups(tree, {name: Group(name, tuple(tree.group_of(name, rank))) for name in tree.group_names()})

    def named_parameters(self, model: toyframe.Model) -> Iterator[tuple[str, Any]]:
        first_names: dict[toyframe.Tensor, str] = {}
        for name, tensor in model.weights.items():
            if first_names.setdefault(tensor, name) == name:
                yield name, tensor

    def view_tensor(self, value: Any) -> TensorView | None:
        return ToyView(value) if isinstance(value, toyframe.Tensor) else None

    def expand(self, value: Any) -> Branch | None:
        # The tensors load in place, so there is nothing to rebuild.
        return Branch(value.weights, lambda loaded: value) if isinstance(value, toyframe.Model) else None

    def new_tensor(self, shape: Shape, dtype: str) -> toyframe.Tensor:
        return toyframe.Tensor(np.empty(shape, dtypes.numpy_dtype(dtype)))

    def devices(self) -> list[str]:
        return ["cpu"]
