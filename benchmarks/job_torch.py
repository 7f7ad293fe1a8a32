"""Two ranks of DTensors, against PyTorch's distributed checkpoints."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from measuring import Contender, Floor, Hyperpar, compete
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from workloads import WORKLOADS

import hyperpar as hp

platform = hp.init("torch")
torch.set_num_threads(1)  # as torchrun does
RANK, SIZE, SHAPES = platform.get_rank(), platform.get_world_size(), WORKLOADS[sys.argv[1]]
MESH = init_device_mesh("cpu", (SIZE,))


def sharded(dim: int, make: Callable[..., torch.Tensor]) -> dict[str, DTensor]:
    def one(shape: tuple[int, ...]) -> DTensor:
        along = min(dim, len(shape) - 1)
        local = [length // SIZE if at == along else length for at, length in enumerate(shape)]
        return DTensor.from_local(make(local), MESH, [Shard(along)])

    return {name: one(shape) for name, shape in SHAPES.items()}


torch.manual_seed(RANK)
STATE, TARGETS = sharded(0, torch.rand), (sharded(0, torch.ones), sharded(1, torch.ones))


class Dcp(Contender):
    """Its writer calls fsync by default."""

    def save(self, path: Path) -> None:
        dcp.save(STATE, checkpoint_id=path)

    def load(self, path: Path, columns: bool) -> Any:
        dcp.load(TARGETS[columns], checkpoint_id=path)
        return TARGETS[columns]

    def start_save(self, path: Path) -> Callable[[], object]:
        future: Any = dcp.async_save(STATE, checkpoint_id=path)
        return future.result


def check(loaded: dict[str, DTensor]) -> None:
    name = next(iter(SHAPES))
    if not torch.equal(loaded[name].full_tensor(), STATE[name].full_tensor()):
        raise SystemExit(f"{name} did not load as it was saved")
    loaded[name].to_local().zero_()


floor = Floor([tensor.to_local().numpy() for tensor in STATE.values()], RANK)
compete({"floor": floor, "hyperpar": Hyperpar(STATE, *TARGETS), "peer": Dcp()}, check)
