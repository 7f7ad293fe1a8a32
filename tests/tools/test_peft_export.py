"""PEFT opens an export with `from_pretrained`. The model that was saved, and PEFT's own files, are the oracle."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hyperpar as hp
from hyperpar.errors import DamagedError, InvalidValueError, MismatchError, NotFoundError, UnsupportedFormatError
from tests.support.runs import command
from tests.tools.hf_models import logits, train
from tests.tools.small_llama import make_model, make_optimizer, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
TARGETS = {"target_modules": ["q_proj", "v_proj"]}


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "task_type": "CAUSAL_LM", **TARGETS, **options})


CONFIGS = {
    "dora": lambda: lora(use_dora=True),
    "patterns": lambda: lora(use_rslora=True, rank_pattern={"v_proj": 3}, alpha_pattern={"q_proj": 9}),
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: lora(trainable_token_indices=[1, 2]),
    "biases": lambda: lora(bias="all", lora_bias=True, target_modules="all-linear"),
    "own biases": lambda: lora(bias="lora_only", task_type=None),
    "variant": lambda: lora(monteclora_config={}),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "loha": lambda: peft.LoHaConfig(r=2, **TARGETS),
    "lokr": lambda: peft.LoKrConfig(r=2, **TARGETS),
    "oft": lambda: peft.OFTConfig(oft_block_size=4, **TARGETS),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("base")
    make_model(seed=0, tie_word_embeddings=False, attention_bias=True).save_pretrained(path)
    return path


def trained(base, config=None, name="default"):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config or lora(), adapter_name=name)
    train(model, make_optimizer(model.parameters()))
    return model


def opened(base, path, **options):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), path, **options)


@pytest.mark.parametrize("method", CONFIGS)
def test_a_run_needs_no_options_however_it_was_saved(base, tmp_path, method):
    model = trained(base, CONFIGS[method]())
    model.save_pretrained(tmp_path / "theirs")
    optimizer = make_optimizer(model.parameters())
    hp.save(tmp_path / "whole", {"net": model, "optimizer": optimizer})
    hp.save(tmp_path / "trainable", {"model": hp.Trainable(model), "optimizer": optimizer})
    hp.save(tmp_path / "ignoring", model, ignore=["*.base_layer.weight"])
    for source in ("whole", "trainable", "ignoring", "theirs"):
        hp.convert(tmp_path / source, tmp_path / f"from-{source}", to="peft")
        assert torch.equal(logits(opened(base, tmp_path / f"from-{source}")), logits(model)), source
    ours, theirs = (load_file(tmp_path / folder / WEIGHTS) for folder in ("from-whole", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    notes = hp.convert(tmp_path / "whole", tmp_path / "served", to="hf").notes
    assert torch.equal(logits(opened(base, tmp_path / "served")), logits(model))
    assert ("transformers cannot load" in str(notes)) == (method == "prompt")
    if method != "prompt":
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "served")), logits(model))
    hp.convert(tmp_path / "served", tmp_path / "back", to="peft")
    assert torch.equal(logits(opened(base, tmp_path / "back")), logits(model))


def test_training_continues_as_in_an_unbroken_run(base, tmp_path):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(), adapter_name="mine")
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer)
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(2, {"model": hp.Trainable(model), "optimizer": optimizer})
    assert command("convert", tmp_path / "run", tmp_path / "out", "--to", "peft", "--select", "model").exit_code == 0
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model))
    again = trained(base, name="mine")
    hp.load(tmp_path / "out", hp.Trainable(again))
    assert torch.equal(logits(again), logits(model))

    continued = opened(base, tmp_path / "out", is_trainable=True)
    assert train(continued, make_optimizer(continued.parameters())) == train(model, make_optimizer(model.parameters()))


def test_several_adapters(base, tmp_path):
    model = trained(base, lora(modules_to_save=["lm_head"]))
    model.add_adapter("second", lora(r=3, init_lora_weights=False))
    model.save_pretrained(tmp_path / "theirs")
    hp.save(tmp_path / "own", {"model": model})
    assert set(hp.read(tmp_path / "theirs")) == set(load_file(tmp_path / "theirs" / WEIGHTS))
    hp.convert(tmp_path / "own", tmp_path / "served", to="hf")
    make_trainer(model, tmp_path / "trainer", max_steps=1, save_steps=1, learning_rate=0.0).train()
    for source in ("own", "theirs", "served", "trainer"):
        out = tmp_path / f"from-{source}"
        assert "second/" in str(hp.convert(tmp_path / source, out, to="peft").notes)
        served = opened(base, out)
        served.load_adapter(out / "second", "second")
        for adapter in ("second", "default"):
            served.set_adapter(adapter)
            model.set_adapter(adapter)
            assert torch.equal(logits(served), logits(model)), (source, adapter)


@pytest.mark.parametrize("name", ["default", "mine"])
def test_a_trainers_step(base, tmp_path, name):
    model = trained(base, lora(use_dora=True, modules_to_save=["lm_head"]), name)
    make_trainer(model, tmp_path / "run", max_steps=2, save_steps=2).train()
    hp.convert(tmp_path / "run", tmp_path / "native")
    for number, (source, select) in enumerate([("run", None), ("run", "model"), ("native", None)]):
        hp.convert(tmp_path / source, tmp_path / str(number), to="peft", select=select)
        assert torch.equal(logits(opened(base, tmp_path / str(number))), logits(model))


def test_weights_of_the_base_model_that_changed(base, tmp_path):
    resized = AutoModelForCausalLM.from_pretrained(base)
    resized.resize_token_embeddings(40, mean_resizing=False)
    model = peft.get_peft_model(resized, lora())
    resized.model.norm.requires_grad_(True)
    train(model, make_optimizer(model.parameters()))
    hp.save(tmp_path / "own", model)
    assert "resized, pass --assets" in hp.convert(tmp_path / "own", tmp_path / "out", to="peft", dry_run=True).notes[0]
    hp.convert(tmp_path / "own", tmp_path / "out", to="peft", assets=base)
    fresh = AutoModelForCausalLM.from_pretrained(base)
    fresh.resize_token_embeddings(40, mean_resizing=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "out")), logits(model))

    # An export to hf has the whole model too, which does not show what was trained.
    assert "you have resized" in str(hp.convert(tmp_path / "own", tmp_path / "served", to="hf", assets=base).notes)
    hp.convert(tmp_path / "served", tmp_path / "again", to="peft")
    assert set(load_file(tmp_path / "again" / WEIGHTS)) == set(load_file(tmp_path / "out" / WEIGHTS))


@pytest.mark.parametrize("initialisation", ["pissa", "pissa_niter_1"])
def test_an_initialisation_that_changed_the_base_model(base, tmp_path, initialisation):
    model = trained(base, lora(init_lora_weights=initialisation))
    hp.save(tmp_path / "own", model)
    notes = hp.convert(tmp_path / "own", tmp_path / "out", to="peft").notes
    is_warned = "changed the base model's weights" in str(notes)
    assert is_warned != torch.equal(logits(opened(base, tmp_path / "out")), logits(model))


def test_alpha_is_never_guessed(base, tmp_path):
    model = trained(base, name="mine")
    hp.save(tmp_path / "own", {"model": dict(model.state_dict())})
    with pytest.raises(NotFoundError, match=r"peft_config\['mine'\].save_pretrained\('DIR/mine'\)"):
        hp.convert(tmp_path / "own", tmp_path / "out", to="peft", assets=base)
    for wrong in (lora(r=4), lora(use_dora=True), lora(target_modules=["q_proj"])):
        wrong.save_pretrained(tmp_path / "wrong")
        with pytest.raises(MismatchError, match="does not fit the adapter"):
            hp.convert(tmp_path / "own", tmp_path / "out", to="peft", assets=tmp_path / "wrong")
    model.peft_config["mine"].save_pretrained(tmp_path / "config/mine")
    hp.convert(tmp_path / "own", tmp_path / "out", to="peft", assets=tmp_path / "config")
    hp.convert(tmp_path / "own", tmp_path / "like", like=tmp_path / "out")
    hp.save(tmp_path / "recorded", model)
    hp.convert(tmp_path / "own", tmp_path / "like-saved", to="peft", like=tmp_path / "recorded")
    for folder in ("out", "like", "like-saved"):
        assert torch.equal(logits(opened(base, tmp_path / folder)), logits(model))

    lora(lora_alpha=99).save_pretrained(tmp_path / "wrong")
    result = hp.convert(tmp_path / "recorded", tmp_path / "right", to="peft", assets=tmp_path / "wrong")
    assert "differs in lora_alpha" in str(result.notes)
    assert json.loads((tmp_path / "right/adapter_config.json").read_text())["lora_alpha"] == 5


def test_transformers_opens_an_adapter_on_its_base(base, tmp_path):
    model = trained(base)
    model.save_pretrained(tmp_path / "theirs")
    injected = AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
    hp.save(tmp_path / "own", {"model": model})
    hp.save(tmp_path / "injected", {"model": injected})
    for source, options in (("own", {"select": "model", "assets": base}), ("theirs", {}), ("injected", {})):
        hp.convert(tmp_path / source, tmp_path / f"from-{source}", to="hf", **options)
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / f"from-{source}")), logits(model))


def test_an_export_to_hf_still_has_every_tensor(base, tmp_path):
    model = trained(base)
    hp.save(tmp_path / "own", {"model": model, "seen": torch.ones(2)})
    assert hp.convert(tmp_path / "own", tmp_path / "out", to="hf").left_out == []
    again = peft.get_peft_model(make_model(seed=1, tie_word_embeddings=False, attention_bias=True), lora())
    assert hp.load(tmp_path / "out", {"model": again, "seen": torch.zeros(2)})["seen"].sum() == 2
    assert torch.equal(logits(again), logits(model))


def test_an_adapters_folder_has_the_format_hf(base, tmp_path):
    model = trained(base)
    model.save_pretrained(tmp_path / "theirs")
    torch.save({"step": 2}, tmp_path / "theirs/progress.pt")
    assert json.loads(command("inspect", tmp_path / "theirs", "--json").stdout)["format"] == "hf"
    assert hp.convert(tmp_path / "theirs", tmp_path / "out", to="hf").source_format == "hf"
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), load_file(tmp_path / "theirs" / WEIGHTS))
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert hp.convert(tmp_path / "pickled", tmp_path / "copy", to="peft").source_format == "torch"
    hp.save(tmp_path / "own", model)
    for like in ("theirs", "pickled"):
        assert hp.convert(tmp_path / "own", tmp_path / f"like-{like}", like=tmp_path / like).format == "peft"


def test_a_config_that_was_edited(base, tmp_path):
    model = trained(base)
    model.save_pretrained(tmp_path / "theirs")
    config = tmp_path / "theirs/adapter_config.json"
    config.write_text(config.read_text(), "utf-16")
    hp.convert(tmp_path / "theirs", tmp_path / "out", to="peft")
    assert torch.equal(logits(opened(base, tmp_path / "out")), logits(model))
    config.write_text('{"peft_type": "LORA",\n}')
    with pytest.raises(DamagedError, match=r"not valid JSON \(.*line \d"):
        hp.convert(tmp_path / "theirs", tmp_path / "damaged", to="peft")


def test_a_base_model_without_a_name(tmp_path):
    make_model(seed=0).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(make_model(seed=0), lora(init_lora_weights=False))
    hp.save(tmp_path / "own", model)
    remedy = "pass --assets with the base model's directory, or pass --to peft"
    assert remedy in hp.convert(tmp_path / "own", tmp_path / "nameless", to="hf").notes[0]
    model.config.save_pretrained(tmp_path / "config")
    with pytest.raises(InvalidValueError, match=remedy):
        hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "config")
    hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "base")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model))


def test_a_merged_model_is_no_adapter(base, tmp_path):
    model = trained(base)
    model.save_pretrained(tmp_path / "assets")
    shutil.copy(base / "config.json", tmp_path / "assets")
    merged = model.merge_and_unload()
    hp.save(tmp_path / "own", merged)
    with pytest.raises(InvalidValueError, match="pass --to hf"):
        hp.convert(tmp_path / "own", tmp_path / "out", to="peft")
    hp.convert(tmp_path / "own", tmp_path / "out", to="hf", assets=tmp_path / "assets")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(merged))


@pytest.mark.parametrize(
    "config",
    [peft.VeraConfig(r=2, **TARGETS), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)],
    ids=["vera", "prefix"],
)
def test_another_method_goes_through_its_own_files(base, tmp_path, config):
    model = trained(base, config)
    hp.save(tmp_path / "own", model)
    for to in ("peft", "hf"):
        with pytest.raises(UnsupportedFormatError, match="call its save_pretrained"):
            hp.convert(tmp_path / "own", tmp_path / "out", to=to, assets=base)
    assert "call its save_pretrained" in hp.convert(tmp_path / "own", tmp_path / "tensors", to="hf").notes[0]
    hp.load(tmp_path / "tensors", model).save_pretrained(tmp_path / "theirs")
    hp.convert(tmp_path / "theirs", tmp_path / "out", to="peft")
    assert torch.equal(logits(opened(base, tmp_path / "out")), logits(model))
