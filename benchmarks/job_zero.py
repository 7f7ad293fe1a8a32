"""One part of the ZeRO benchmark. The arguments are PART DIRECTORY GIGABYTES. Rank 0 prints a line of JSON."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import WARMED_BYTES, warm_free_memory
from torch.distributed.fsdp import fully_shard
from workloads import transformer

import hyperpar as hp
from hyperpar.storage import open_storage

PART = sys.argv[1]
DIRECTORY = Path(sys.argv[2])
# Each parameter takes 12 bytes: a master weight and two moments.
SHAPES = {"1": transformer(width=640, layers=11), "4": transformer(width=1024, layers=20)}[sys.argv[3]]
RUN = DIRECTORY / "run"
UNIVERSAL = DIRECTORY / "universal"
TAG = "global_step1"
CHECKED = "layer1_down"


class Weight(torch.nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(shape))

    def forward(self) -> torch.Tensor:
        return self.weight.square().sum()


class Model(torch.nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({name: Weight(shape) for name, shape in SHAPES.items()})

    def forward(self) -> torch.Tensor:
        return torch.stack([module() for module in self.values()]).sum()


def start_engine(**options: Any) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, and no load uses it
    hp.init("torch")  # unlike DeepSpeed's own start, it listens only on loopback
    deepspeed.init_distributed("gloo")
    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | options)
    return engine


def sums_of_engine(engine: Any) -> list[float]:
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    weight = engine.module[CHECKED].weight
    return sums(safe_get_full_fp32_param(weight), safe_get_full_optimizer_state(weight, "exp_avg"))


def sums(*tensors: torch.Tensor) -> list[float]:
    """Each element is weighted by its position, so that a misplaced one shows."""
    return [(tensor.double().flatten() * torch.arange(tensor.numel())).sum().item() for tensor in tensors]


def timed(work: Callable[[], object]) -> float:
    """Until the last rank has finished. The marker tells the benchmark when to watch the memory."""
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    warm_free_memory(WARMED_BYTES // (dist.get_world_size() if dist.is_initialized() else 1))
    barrier()
    (DIRECTORY / "working").touch()
    time.sleep(0.5)
    barrier()
    began = time.perf_counter()
    work()
    barrier()
    seconds = time.perf_counter() - began
    time.sleep(0.5)
    (DIRECTORY / "working").unlink(missing_ok=True)
    return seconds


def write() -> dict[str, Any]:
    engine = start_engine()
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(RUN, TAG)
    return {"sums": sums_of_engine(engine)}


def to_universal() -> dict[str, Any]:
    from deepspeed.checkpoint import ds_to_universal

    sys.argv[1:] = [f"--input_folder={RUN / TAG}", f"--output_folder={UNIVERSAL / TAG}", "--inject_missing_state"]
    return {"seconds": timed(lambda: ds_to_universal.main(ds_to_universal.parse_arguments()))}


def load_universal() -> dict[str, Any]:
    engine = start_engine(checkpoint={"load_universal": True})
    return {"seconds": timed(lambda: engine.load_checkpoint(UNIVERSAL, TAG)), "sums": sums_of_engine(engine)}


def load_with_hyperpar() -> dict[str, Any]:
    platform = hp.init("torch")
    # hyperpar's code is imported on first use, and no contender's imports are timed.
    load = hp.load
    importlib.import_module("hyperpar.formats.step_finders")
    model = Model()
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    storage = open_storage(RUN)
    seconds = timed(lambda: load(storage, {"model": model, "optimizer": optimizer}))
    weight = model[CHECKED].weight
    return {
        "seconds": seconds,
        "sums": sums(weight.full_tensor(), optimizer.state[weight]["exp_avg"].full_tensor()),
        "bytes_read": max(platform.all_gather_object(storage.traffic.totals().bytes_read)),
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (write, to_universal, load_universal, load_with_hyperpar)}
    print(json.dumps({"part": PART} | parts[PART]()))
