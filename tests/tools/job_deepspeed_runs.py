"""Run on each of three ranks, this has DeepSpeed write a run of every kind, and what each should be read as."""

import os
import random
import shutil
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.ops.adam import FusedAdam
from deepspeed.pipe import PipelineModule
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from deepspeed_model import (
    GLOBAL_BATCH,
    LAST_STEP,
    SAVED_STEP,
    Model,
    batch,
    groups_of,
    make_optimizer,
    make_scheduler,
)
from torch import nn
from updates import mean_over_ranks

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 10}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **options}}


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
RUNS = {
    "zero0": zero(0),
    "zero0_bf16": zero(0) | BF16,
    "zero0_fused_fp16": zero(0) | {"fp16": {"enabled": True, "initial_scale_power": 0}},
    "zero1": zero(1),
    "zero1_sgd": zero(1),
    "zero1_bf16_optimizer": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "zero2": zero(2, round_robin_gradients=True, parameter_alignment=True),
    "zero2_elastic": zero(2, elastic_checkpoint=True),
    "zero2_fused": zero(2),
    "zero2_fp16": zero(2) | FP16,
    "zero2_offload": zero(2, **OFFLOAD),
    "zero3": zero(3, sub_group_size=12),
    "zero3_sgd": zero(3),
    "zero3_bf16": zero(3) | BF16,
    "zero3_offload": zero(3, **OFFLOAD),
}


class UncompiledFusedAdam(FusedAdam):
    """DeepSpeed's own class and `step`, with the kernel in Python, since compiling that takes a minute."""

    def __init__(self, groups):
        settings = {"lr": 0.05, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
        torch.optim.Optimizer.__init__(self, groups, settings)
        self.adam_w_mode = 1
        self.set_grad_none = True
        self._dummy_overflow_buf = None

    @staticmethod
    def multi_tensor_adam(chunk, overflow, tensors, lr, beta1, beta2, eps, step, mode, corrects, decay):
        for gradient, weight, first, second in zip(*tensors, strict=True):
            first.lerp_(gradient, 1 - beta1)
            second.lerp_(gradient.square(), 1 - beta2)
            update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
            weight.sub_(lr * (update + decay * weight))


def start(model, optimizer, config):
    common = {
        "train_batch_size": GLOBAL_BATCH,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    scheduler = make_scheduler(optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=common | config)[0]


def train(engine, steps):
    losses = []
    for step in steps:
        loss = engine(batch(step, engine.global_rank, engine.world_size))
        engine.backward(loss)
        engine.step()
        losses.append(mean_over_ranks(loss))
    return losses


def write_run(root, name, config):
    model = Model(seed=0)
    is_fused = "fused" in name
    optimizer = UncompiledFusedAdam(groups_of(model)) if is_fused else make_optimizer(name, model)
    engine = start(model, optimizer, config)
    run = root / name
    train(engine, range(1))
    engine.save_checkpoint(run, tag="first")
    train(engine, range(1, SAVED_STEP))
    engine.save_checkpoint(run, client_state={"epoch": 2, "order": torch.arange(4), "shuffler": random.Random(0)})
    if name == "zero3":
        engine.save_checkpoint(root / "without_frozen", tag="best-1.5", exclude_frozen_parameters=True)

    expected = {"module": {key: tensor.clone() for key, tensor in model.state_dict().items()}}
    expected["losses"] = train(engine, range(SAVED_STEP, LAST_STEP))
    if engine.global_rank == 0:
        if "zero0" not in name and "bf16_optimizer" not in name:
            expected["fp32"] = get_fp32_state_dict_from_zero_checkpoint(run)
        torch.save(expected, root / f"{name}.pt")
    engine.destroy()


def write_split_runs(root):
    """Each has two layers, one slice or one expert on each rank. Rank 0 keeps what the whole model should be."""
    torch.manual_seed(0)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True} | zero(1)
    inputs = torch.ones(2, 3)

    def start_split(model, groups=None, **options):
        parameters = groups or model.parameters()
        return deepspeed.initialize(None, model, torch.optim.AdamW, parameters, config=config | options)[0]

    def save(engine, name, whole):
        engine.save_checkpoint(root / name, f"global_step{SAVED_STEP}")
        if torch.distributed.get_rank() == 0:
            torch.save({"fp32": whole}, root / f"{name}.pt")

    model = nn.Sequential(nn.Linear(3, 3), MoE(3, nn.Linear(3, 3), num_experts=3, ep_size=3))
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    save(start_split(model, groups), "experts", {})

    model = PipelineModule([nn.Linear(3, 3) for _ in range(6)], num_stages=3, loss_fn=nn.MSELoss())
    engine = start_split(model)
    engine.train_batch(iter([(inputs, inputs)]))
    stages = from_all_ranks(dict(model.state_dict()))
    save(engine, "pipeline", {name: tensor for stage in stages for name, tensor in stage.items()})

    model = nn.Sequential(nn.Linear(3, 6, bias=False), nn.Linear(6, 3, bias=False))
    model.register_buffer("scale", torch.ones(2))
    cuts = [
        {"patterns": [r".*0\.weight$"], "partition_type": "column"},
        {"patterns": [r".*1\.weight$"], "partition_type": "row"},
    ]
    partition = {"use_default_specs": False, "layer_specs": cuts}
    engine = start_split(model, tensor_parallel={"autotp_size": 3, "partition_config": partition})
    engine.backward(engine(inputs).square().mean())
    engine.step()
    whole = {f"{layer}.weight": torch.cat(from_all_ranks(model[layer].weight.data), layer) for layer in range(2)}
    save(engine, "tensor_parallel", whole)


def from_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def to_universal(root, name):
    """The universal form gets a run's directory of its own, with `latest_universal`."""
    source = root / name / f"global_step{SAVED_STEP}"
    output = root / f"{name}_universal" / f"global_step{SAVED_STEP}_universal"
    sys.argv[1:] = [f"--input_folder={source}", f"--output_folder={output}", "--inject_missing_state"]
    sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    shutil.copy(root / f"{name}.pt", root / f"{name}_universal.pt")


def join(root):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    # DeepSpeed asks for fast float16 kernels, which not every processor has. PyTorch's slow ones do here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # PyTorch's usual store listens on every interface, and asks the name server who its clients are.
    ranks = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    deepspeed.init_distributed("gloo", init_method=(root / "store").as_uri(), **ranks)


def main():
    root = Path(sys.argv[1])
    join(root)
    for name, config in RUNS.items():
        write_run(root, name, config)
    write_split_runs(root)
    if torch.distributed.get_rank() == 0:
        for name in ("zero2", "zero3", "zero3_bf16", "pipeline", "tensor_parallel"):
            to_universal(root, name)


if __name__ == "__main__":
    main()
