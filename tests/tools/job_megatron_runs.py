"""One rank of a job that trains Megatron-Core's GPT on the CPU: `job_megatron_runs.py FOLDER`.

The model, the optimizers and the `torch_dist` save are Megatron's own. Its training script is not in the package, so
the few lines that gather a checkpoint's parts and name its folders follow `megatron/training/checkpointing.py`.
"""

import argparse
import contextlib
import json
import queue
import random
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import hyperpar as hp
from tests.support.megatron_rules import merge_rules

SAVED_STEP = 2
LAST_STEP = 5
BATCH = 4
LAYERS = 4


def stand_in_for_cuda():
    """Megatron asks for the current CUDA device wherever it makes a tensor."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = MagicMock()
    torch.Tensor.cuda = lambda self, *_, **__: self
    own_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: own_type(self, *to) if to else own_type(self).replace(".", ".cuda.")
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()
    filesystem_async._results_queue = queue.Queue()  # its own would start a process that imports everything again
    for name in "tensor", "zeros", "ones":
        setattr(torch, name, on_cpu(getattr(torch, name)))


def on_cpu(make):
    return lambda *arguments, **options: make(*arguments, **options | {"device": "cpu"})


def lay_out(tp=1, pp=1, vp=None, ep=1):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, vp, expert_model_parallel_size=ep)


def build(experts=None, bf16=False, tied=False):
    """This rank's chunks of the model."""
    chunk_count = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=not experts,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        num_moe_experts=experts,
        bf16=bf16,
        params_dtype=torch.bfloat16 if bf16 else torch.float32,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        virtual_pipeline_model_parallel_size=chunk_count,
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
    )
    return [
        GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=experts),
            vocab_size=32,
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=tied,
            vp_stage=stage,
        )
        for stage in (range(chunk_count) if chunk_count else [None])
    ]


class Trainer:
    def __init__(self, sharding=None, **options):
        torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
        self.sharding = sharding
        self.options = options
        chunks = build(**options)
        config = self.config = chunks[0].config
        settings = DistributedDataParallelConfig(use_distributed_optimizer=bool(sharding))
        wrapped = [Float16Module(config, chunk) if config.bf16 else chunk for chunk in chunks]
        self.chunks = [DistributedDataParallel(config, settings, chunk) for chunk in wrapped]
        self.models = {"model" if len(chunks) == 1 else f"model{index}": chunk for index, chunk in enumerate(chunks)}
        optimizer_config = OptimizerConfig(
            lr=0.01,
            weight_decay=0.1,
            clip_grad=0.0,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=bool(sharding),
        )
        self.optimizer = get_megatron_optimizer(optimizer_config, self.chunks)
        self.scheduler = OptimizerParamScheduler(self.optimizer, 0, 0.01, 0, 0, 99, "constant", 0.1, 0.1, 9, "constant")

    def train(self, steps):
        (model,) = self.chunks
        losses = []
        for step in steps:
            model.zero_grad_buffer()
            self.optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            model.finish_grad_sync()
            self.optimizer.step()
            self.scheduler.step(BATCH)
            losses.append(loss.item())
        return losses

    def take_steps_without_data(self):
        """A pipeline's schedule and the experts' dispatch need CUDA, so these gradients are made from the weights."""
        for step in range(SAVED_STEP):
            for parameter in (parameter for chunk in self.chunks for parameter in chunk.parameters()):
                parameter.main_grad.copy_((parameter.data * 50 + step + 1).sin())
            self.optimizer.step()
            self.scheduler.step(BATCH)

    def sharded_state(self, **options):
        metadata = {"distrib_optim_sharding_type": self.sharding, "chained_optim_avoid_prefix": True}
        state = {key: model.sharded_state_dict() for key, model in self.models.items()}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, metadata=metadata, **options)}

    def common_state(self):
        sizes = {name: value for name, value in vars(self.config).items() if name.endswith("parallel_size")}
        args = argparse.Namespace(
            **sizes,
            num_layers=LAYERS,
            num_experts=self.config.num_moe_experts,
            swiglu=True,
            untie_embeddings_and_output_weights=not self.options.get("tied"),
            consumed_train_samples=SAVED_STEP * BATCH,
            params_dtype=self.config.params_dtype,
        )
        return {
            "args": args,
            "checkpoint_version": 3.0,
            "iteration": SAVED_STEP,
            "opt_param_scheduler": self.scheduler.state_dict(),
        }

    def save(self, folder):
        """Saves the same state as a run in each of the two formats."""
        tp, pp = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_pipeline_model_parallel_group()
        ep = parallel_state.get_expert_model_parallel_group()
        generators = [{"random_rng_state": random.getstate(), "np_rng_state": np.random.get_state()}]
        iteration = f"iter_{SAVED_STEP:07d}"

        replica = parallel_state.get_data_parallel_rank()
        shared = ShardedObject("rng_state", generators, (pp.size(), tp.size()), (pp.rank(), tp.rank()), replica)
        (folder / "torch_dist" / iteration).mkdir(parents=True, exist_ok=True)
        state = self.common_state() | self.sharded_state() | {"rng_state": shared}
        dist_checkpointing.save(state, str(folder / "torch_dist" / iteration))

        numbers = "".join(f"_{group.rank():03d}" for group in (pp, ep) if group.size() > 1)
        own = folder / "torch" / iteration / f"mp_rank_{tp.rank():02d}{numbers}"
        own.mkdir(parents=True, exist_ok=True)
        if self.sharding:
            self.optimizer.save_parameter_state(own / "distrib_optim.pt")
        if parallel_state.get_expert_data_parallel_rank() == 0:
            state = self.common_state() | {key: model.state_dict() for key, model in self.models.items()}
            state |= {"optimizer": self.optimizer.state_dict(), "rng_state": generators}
            torch.save(state, own / "model_optim_rng.pt")
        dist.barrier()
        for name in ("torch_dist", "torch") if dist.get_rank() == 0 else ():
            (folder / name / "latest_checkpointed_iteration.txt").write_text(str(SAVED_STEP))


def loss_of(model, step):
    tokens = torch.randint(32, (BATCH, 8), generator=torch.Generator().manual_seed(step))
    future = torch.ones(1, 1, 8, 8).triu(1).bool()
    return model(tokens, torch.arange(8).expand(BATCH, 8), future, labels=tokens.roll(1, 1)).mean()


LAYOUTS = {
    "pipeline": ({"tp": 2, "pp": 2, "vp": 2}, {"bf16": True, "tied": True}),
    "experts": ({"pp": 2, "ep": 2}, {"experts": 4}),
    "distributed": ({"tp": 2}, {"bf16": True, "sharding": "fully_reshardable"}),
    "distributed_pipeline": ({"pp": 2, "vp": 2}, {"bf16": True, "sharding": "fully_reshardable"}),
    "distributed_experts": ({"ep": 2}, {"experts": 4, "bf16": True, "sharding": "fully_reshardable"}),
    "buckets": ({}, {"bf16": True, "sharding": "dp_reshardable"}),
}


def save(folder):
    lay_out(tp=2)
    trainer = Trainer()
    trainer.train(range(SAVED_STEP))
    trainer.save(folder / "trained")
    losses = trainer.train(range(SAVED_STEP, LAST_STEP))
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    for name, (sizes, options) in LAYOUTS.items():
        lay_out(**sizes)
        trainer = Trainer(**options)
        trainer.take_steps_without_data()
        trainer.save(folder / name)


def resume(folder):
    """Megatron's own model and optimizer continue without tensor parallelism, from their sharded state dicts."""
    lay_out()
    trainer = Trainer()
    trainer.take_steps_without_data()  # the optimizer now has slots, and the weights are wrong
    state = hp.Checkpointer(folder / "trained/torch_dist").resume(trainer.sharded_state()).state
    assert state["optimizer"]["state"]["common_step"] == SAVED_STEP
    expected = json.loads((folder / "losses.json").read_text())
    np.testing.assert_allclose(trainer.train(range(SAVED_STEP, LAST_STEP)), expected, rtol=1e-5)


def continue_in_plain_pytorch(folder):
    """The model is an ordinary module here, with one tensor for each layer, and the optimizer is PyTorch's."""
    expected = json.loads((folder / "losses.json").read_text())
    for name, rules in ("torch_dist", None), ("torch", merge_rules(ranks=2)):
        (model,) = build()
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=0.5)
        resumed = hp.Checkpointer(folder / "trained" / name, rules=rules).resume(
            {"model": model, "optimizer": optimizer}
        )
        losses = []
        for step in range(resumed.step, LAST_STEP):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        np.testing.assert_allclose(losses, expected, rtol=1e-5, err_msg=name)


if __name__ == "__main__":
    hp.init("torch")
    stand_in_for_cuda()
    save(Path(sys.argv[1]))
    resume(Path(sys.argv[1]))
    continue_in_plain_pytorch(Path(sys.argv[1]))
    print("passed")
