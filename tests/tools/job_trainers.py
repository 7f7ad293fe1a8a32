"""Run on each of two ranks, this has the Trainer and Lightning train to the end. It then removes their last steps."""

import json
import os
import shutil
import sys
from pathlib import Path

import deepspeed
import lightning
import peft
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from small_llama import (
    GLOBAL_BATCH,
    LAST_STEP,
    SAVED_STEP,
    TOKENS,
    make_model,
    make_optimizer,
    make_scheduler,
    make_trainer,
)
from torch.distributed.fsdp import fully_shard
from updates import mean_over_ranks

import hyperpar as hp

WORLD_SIZE = 2
ACCUMULATION = 2
ZERO_3 = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0.0,
}
ZERO_2 = ZERO_3 | {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
LIGHTNING_ZERO_2 = {"zero_optimization": ZERO_2["zero_optimization"], "zero_allow_untested_optimizer": True}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model(seed=0)
        self.losses = []

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        loss = self.net(tokens, labels=tokens).loss
        self.losses.append(mean_over_ranks(loss))
        return loss

    def configure_optimizers(self):
        optimizer = make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": make_scheduler(optimizer), "interval": "step"}]


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's own insists on a GPU, and needs its device to have an index."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.set_world_ranks()


def with_trainer(directory, model=None, **options):
    batch_size = GLOBAL_BATCH // WORLD_SIZE // ACCUMULATION
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": ACCUMULATION}
    trainer = make_trainer(model or make_model(seed=0), directory, **sizes, **options)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_lightning(directory, strategy):
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=WORLD_SIZE,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_steps=LAST_STEP,
        callbacks=[ModelCheckpoint(directory, every_n_train_steps=SAVED_STEP // 2, save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    sampler = torch.utils.data.DistributedSampler(TOKENS, shuffle=False)
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, batch_size=GLOBAL_BATCH // WORLD_SIZE, sampler=sampler))
    return module.losses


def remove_later_steps(root):
    for step in range(SAVED_STEP + 1, LAST_STEP + 1):
        for path in [*root.glob(f"*/checkpoint-{step}"), *root.glob(f"*/*step={step}.ckpt")]:
            (shutil.rmtree if path.is_dir() else os.remove)(path)


def main():
    root = Path(sys.argv[1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    hp.init("torch")  # unlike the trainers' own start, it listens only on loopback
    losses = {
        "lightning": with_lightning(root / "lightning", "ddp"),
        "lightning_sharded": with_lightning(root / "lightning_sharded", ModelParallelStrategy(WORLD_SIZE, 1)),
        "lightning_zero_2": with_lightning(root / "lightning_zero_2", DeepSpeedOnCpu(config=LIGHTNING_ZERO_2)),
        "trainer": with_trainer(root / "trainer"),
        "trainer_zero_3": with_trainer(root / "trainer_zero_3", deepspeed=ZERO_3),
    }
    adapted = peft.get_peft_model(make_model(seed=0), peft.LoraConfig(r=2))
    with_trainer(root / "lora_zero_2", adapted, deepspeed=ZERO_2, max_steps=SAVED_STEP)
    dist.barrier()
    if dist.get_rank() == 0:
        remove_later_steps(root)
        (root / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
