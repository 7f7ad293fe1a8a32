"""Checkpoints pass between the real tools."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import hyperpar as hp
from hyperpar.testing import run_ranks


def generated(path):
    model, loading = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not loading["missing_keys"]
    assert model.lm_head.weight is model.transformer.wte.weight
    prompt = torch.tensor([[464, 318, 257]])
    return model.generate(prompt, max_new_tokens=20, do_sample=False).tolist(), model(prompt).logits.tolist()


def test_gpt2_goes_to_tensor_parallel_ranks_to_orbax_and_back(tmp_path):
    """HYPERPAR_TEST_GPT2 may name the directory of a pretrained model, to use instead of a small random one."""
    if not (original := os.environ.get("HYPERPAR_TEST_GPT2")):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=500, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        GPT2LMHeadModel(config).save_pretrained(original := tmp_path / "original", max_shard_size="100KB")
    run_ranks([sys.executable, Path(__file__).with_name("job_gpt2.py"), original, tmp_path / "tp2"], 2, timeout=240)
    hp.convert(tmp_path / "tp2", tmp_path / "export", to="orbax", select="model")
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", orbax.restore(tmp_path / "export"))
    hp.convert(tmp_path / "orbax", tmp_path / "back", to="hf", assets=original, shard_bytes=100_000)
    hp.convert(tmp_path / "tp2", tmp_path / "direct", to="hf", assets=original, select="model")
    assert generated(tmp_path / "back") == generated(tmp_path / "direct") == generated(original)


def test_a_whole_run_passes_through_orbax_and_dcp(tmp_path):
    def build(steps):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        state = {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            state["schedule"].step()
        return state

    hp.save(tmp_path / "own", original := build(2))
    for form in ("orbax", "dcp"):
        hp.convert(tmp_path / "own", tmp_path / form, to=form)
        loaded = hp.load(tmp_path / form, build(0))
        assert repr(loaded["optimizer"].state_dict()["param_groups"]) == repr(
            original["optimizer"].state_dict()["param_groups"]
        )
        torch.testing.assert_close(*(state["optimizer"].state_dict()["state"] for state in (loaded, original)))
        assert loaded["schedule"].state_dict() == original["schedule"].state_dict()


def test_optax_moments_in_orbax_go_into_torch(tmp_path):
    adam, params = optax.adam(0.1), {"w": jax.numpy.ones(3)}
    _, state = adam.update({"w": jax.numpy.arange(3.0)}, adam.init(params))
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", {"params": params, "opt_state": state})
    model = torch.nn.ParameterDict({"w": torch.zeros(3)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    hp.load(tmp_path / "orbax", {"params": model, "opt_state": optimizer})
    model["w"].grad = torch.ones(3)
    optimizer.step()
    expected = optax.apply_updates(params, adam.update(params, state)[0])["w"]
    np.testing.assert_allclose(model["w"].detach(), expected, atol=1e-5)
