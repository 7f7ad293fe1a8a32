"""Run on each of two ranks, this loads and saves sharded models of transformers under their published names."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import hyperpar as hp
from tests.tools.tiny_models import contents, logits, published_contents, tiny, train_step

ROOT = Path(sys.argv[1])


def publish(family, **settings):
    if dist.get_rank() == 0:
        for seed in (0, 1):
            tiny(family, seed, **settings).save_pretrained(ROOT / f"{family}{seed}")
    dist.barrier()
    return ROOT / f"{family}0"


def check(label, state, published):
    """Loads, saves, and compares what was saved with the published files."""
    hp.load(published, state, rules="auto")
    hp.save(ROOT / label, state, rules="auto")
    assert contents(ROOT / label) == published_contents(published), label


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*getattr(model.base_model, "layers", ()), model):
        fully_shard(module, mesh=mesh)
    return model


def parallel(family, **sizes):
    model = getattr(transformers, family).from_pretrained(
        ROOT / f"{family}1", distributed_config=DistributedConfig(**sizes)
    )
    assert "pp_size" in sizes or any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def with_optimizer(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01, foreach=False)}


def check_fsdp():
    for family in ("MixtralForCausalLM", "GPTNeoXForCausalLM", "ViTForImageClassification", "NomicBertForMaskedLM"):
        model = sharded(tiny(family, seed=1))
        check(f"fsdp_{family}", model, publish(family))
        assert torch.equal(logits(model), logits(tiny(family)))


def check_tensor_and_expert_parallel():
    for family in ("MixtralForCausalLM", "Qwen3MoeForCausalLM"):
        published = publish(family)
        for label, sizes in {"tp": {"tp_size": 2}, "ep": {"tp_size": 2, "ep_size": 2}}.items():
            model = parallel(family, **sizes)
            check(f"{label}_{family}", model, published)
            torch.testing.assert_close(logits(model), logits(tiny(family)))


def check_stages():
    """The last stage has only the output layer, which the files omit."""
    family = "Qwen2MoeForCausalLM"
    published = publish(family, tie_word_embeddings=True)
    check("pp", parallel(family, pp_size=2), published)

    original = tiny(family, tie_word_embeddings=True)
    stage = tiny(family, seed=1, tie_word_embeddings=True)
    is_first = dist.get_rank() == 0
    for name in ("model.layers.1", "model.norm", "lm_head") if is_first else ("model.embed_tokens", "model.layers.0"):
        stage.set_submodule(name, torch.nn.Identity())
    hp.load(published, {"model": stage}, rules="auto")
    assert all(torch.equal(tensor, original.state_dict()[name]) for name, tensor in stage.state_dict().items())


def check_optimizer():
    """From FSDP2 to DDP, beside a run that is not broken."""
    family = "MixtralForCausalLM"
    unbroken = with_optimizer(sharded(tiny(family)))
    train_step(*unbroken.values())
    with hp.Checkpointer(ROOT / "run", rules="auto") as checkpoints:
        checkpoints.save(1, unbroken)
    resumed = with_optimizer(torch.nn.parallel.DistributedDataParallel(tiny(family, seed=1)))
    hp.Checkpointer(ROOT / "run", rules="auto").resume(resumed)
    for _ in range(2):
        torch.testing.assert_close(train_step(*resumed.values()), train_step(*unbroken.values()), rtol=1e-5, atol=0)


hp.init("torch")
check_fsdp()
check_tensor_and_expert_parallel()
check_stages()
check_optimizer()
print("done")
