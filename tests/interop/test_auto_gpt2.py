"""GPT-2 stores its matrices as [in, out], and one of them is square."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from flax import nnx
from transformers import GPT2Config, GPT2LMHeadModel

import hyperpar as hp
from hyperpar.checkpoint.rules import Transpose
from tests.interop.layer_pairs import TOLERANCE, load, randomised

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = runpy.run_path(str(EXAMPLES / "round_trip_model.py"))
RULES = EXAMPLE["RULES"]
CONFIG = GPT2Config(vocab_size=11, n_positions=4, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
TOKENS = np.array([[3, 1, 4, 10]])


@pytest.fixture(scope="module")
def twin():
    return randomised(GPT2LMHeadModel(CONFIG))


@pytest.fixture(scope="module")
def published(tmp_path_factory, twin):
    folder = tmp_path_factory.mktemp("published")
    twin.save_pretrained(folder)
    return folder


def fresh():
    return nnx.eval_shape(lambda: EXAMPLE["GPT2"](CONFIG, nnx.Rngs(0)))


@nnx.jit
def logits_of(model):
    return model(TOKENS)


def assert_same_logits(model, twin):
    np.testing.assert_allclose(logits_of(model), twin(torch.from_numpy(TOKENS)).logits.detach(), **TOLERANCE)


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "round_trip.py"))["main"]
    result = CliRunner().invoke(main, [str(tmp_path), "--small", "--steps", "2"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.output.count("No weight is missing") == 2
    before, after = (hp.read(tmp_path / name) for name in ("start", "hf"))
    assert sorted(before) == sorted(after)
    assert all((before[name] != after[name]).any() for name in before)


@pytest.mark.parametrize(
    "rules",
    [
        RULES,
        [*RULES, Transpose("c_*.weight")],
        [*RULES, Transpose("c_attn.weight"), Transpose("mlp.c_*.weight")],
        [Transpose("up.kernel"), *RULES],
    ],
    ids=["none", "all", "the oblong ones", "before auto"],
)
def test_the_user_may_transpose_some_matrices(tmp_path, twin, published, rules):
    model = hp.load(published, fresh(), rules=rules)
    assert_same_logits(model, twin)
    hp.save(tmp_path / "own", model)
    hp.convert(tmp_path / "own", tmp_path / "hf", to="hf", rules=rules, assets=published)
    assert_same_logits(model, GPT2LMHeadModel.from_pretrained(tmp_path / "hf"))


def test_stored_shapes_tell_without_a_config_and_masks_are_passed_over(tmp_path, twin):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4), "transformer.h.0.attn.masked_bias": torch.ones(())}
    torch.save(twin.state_dict() | masks, tmp_path / "old.bin")
    model, report = load(tmp_path / "old.bin", fresh(), RULES)
    assert sorted(report.unused) == sorted(masks)
    assert_same_logits(model, twin)


def test_a_save_has_linear_layers_and_a_conversion_turns_them(tmp_path, twin, published):
    model = hp.load(published, fresh(), rules=RULES)
    hp.save(tmp_path / "saved", model, rules=RULES)
    assert hp.read(tmp_path / "saved")["transformer.h.0.attn.c_attn.weight"].shape == (24, 8)
    hp.convert(tmp_path / "saved", tmp_path / "hf", to="hf", rules="auto", assets=published)
    assert_same_logits(model, GPT2LMHeadModel.from_pretrained(tmp_path / "hf"))

    shutil.copy(published / "config.json", tmp_path / "saved")
    assert_same_logits(hp.load(tmp_path / "saved", fresh(), rules=RULES), twin)


def test_a_conversion_of_plain_variables_needs_no_framework(tmp_path, published):
    hp.save(tmp_path / "own", nnx.to_pure_dict(nnx.state(hp.load(published, fresh(), rules=RULES))))
    program = (
        "import sys; sys.modules.update(jax=None, flax=None, torch=None, transformers=None); import hyperpar as hp;"
        f"from hyperpar.checkpoint.rules import *; hp.convert('own', 'hf', to='hf', rules={RULES}, assets=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, published], cwd=tmp_path, check=True, timeout=120)
    exported = hp.read(tmp_path / "hf")
    for name, tensor in hp.read(published).items():
        np.testing.assert_array_equal(exported[name], tensor, strict=True)


def test_another_family_with_the_same_names_has_linear_layers(tmp_path, published):
    hp.save(tmp_path / "own", hp.load(published, fresh(), rules=RULES))
    config = tmp_path / "assets" / "config.json"
    config.parent.mkdir()
    config.write_text(json.dumps({"model_type": "gpt_bigcode"}), encoding="utf-8-sig")
    conversion = hp.convert(tmp_path / "own", tmp_path / "out", rules=RULES, assets=config.parent, dry_run=True)
    assert conversion.tensors["transformer.h.0.mlp.c_fc.weight"][0] == (32, 8)
    config.write_text("")
    with pytest.raises(hp.HyperparError, match=r"config\.json"):
        hp.convert(tmp_path / "own", tmp_path / "out", rules=RULES, assets=config.parent, dry_run=True)


def test_mindspores_dense_layers_are_turned_too(twin, published):
    attention = ms.nn.CellDict({"c_attn": ms.nn.Dense(8, 24), "c_proj": ms.nn.Dense(8, 8)})
    hp.load(published, {"transformer.h.1.attn": attention}, rules="auto", strict=False)
    expected = twin.transformer.h[1].attn.c_proj.weight.detach().T
    np.testing.assert_array_equal(attention["c_proj"].weight.asnumpy(), expected)
