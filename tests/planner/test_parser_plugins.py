"""A plugin adds a config format with public names only, and takes its place in pluggy's order."""

import json
import re

import pytest

import hyperpar as hp
from hyperpar import planner
from tests.support.snippets import ROOT

LLAMA_PARAMETERS = 8_030_261_248
RIVAL = """
from hyperpar.hooks import hookimpl
from hyperpar.planner import Config, Layer, Model, Parser, language_model

def parse(top, launch):
    layer = Layer(hidden_size=8, heads=1, kv_heads=1, head_size=8, ffn_size=8)
    return Config(Model((language_model("model", [layer], 8, tied=True),)))

@hookimpl({options})
def hyperpar_parsers():
    return [Parser("{name}", lambda top: "model_type" in top, parse)]
"""
WRITTEN_FOR_THE_RELEASE = """
from hyperpar.planner.model import Model
from hyperpar.planner.parsers.documents import Config, Parser, Section
from hyperpar.planner.transformer import Layer, language_model
from hyperpar.platform import hookimpl

def parse(top: Section, launch: Section):
    layers = [Layer(4096, 32, 8, 128, 14336)] * top.layer_count("old_depth")
    return Config(Model((language_model("model", layers, 128256, tied=False),)))

@hookimpl
def hyperpar_parsers():
    return [Parser("old", lambda top: "old_depth" in top, parse)]
"""


def example_in_the_guide(language):
    section = (ROOT / "docs" / "plugins.md").read_text().partition("\n## Config parsers\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def loom(install_plugin, write):
    install_plugin("loom", example_in_the_guide("python"))
    return write(example_in_the_guide("toml"), "loom.toml")


def test_the_guides_parser_imports_only_public_names():
    imports = dict(re.findall(r"^from (\S+) import (.*)", example_in_the_guide("python"), re.MULTILINE))
    assert set(imports) == {"hyperpar.hooks", "hyperpar.planner"}
    assert set(imports["hyperpar.planner"].split(", ")) <= set(planner.__all__)


def test_the_guides_parser_serves_the_commands(loom, llama, run):
    described = json.loads(run("describe", loom, "--json", "--set", "loom.training.offload=true").stdout)
    assert described["format"] == "Loom"
    assert described["parameters"] == LLAMA_PARAMETERS
    assert described["run"] == {"seq_len": 8192, "tp": 2}
    assert described["defaulted"] == {"loom.model.tied": False}
    assert described["notes"] == ["loom.training.offload is not modelled"]

    job = ["--hardware", "H100", "--devices", 8, "--global-batch", 16, "--json"]
    own = json.loads(run("estimate", loom, *job).stdout)
    built_in = json.loads(run("estimate", llama, *job, "--seq-len", 8192, "--tp", 2).stdout)
    assert own["stages"] == built_in["stages"]
    assert json.loads(run("plan", loom, *job).stdout)["plans"][0]["fits"]


def test_the_guides_parser_counts_experts_as_a_built_in_one_does(loom, llama):
    own = planner.read_config(loom, overrides={"loom.model.experts": 8, "loom.model.top_k": 2})
    mixtral = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    assert own.model == planner.read_config(llama, overrides=mixtral).model


def test_a_plugins_errors_name_the_key_and_the_remedy(loom):
    with pytest.raises(hp.HyperparError, match=r"has no loom\.model\.top_k; pass --set loom\.model\.top_k=VALUE"):
        planner.read_config(loom, overrides={"loom.model.experts": 8})


@pytest.mark.parametrize(
    ("options_by_plugin", "winner"),
    [
        ({"plain": ""}, "plain"),
        ({"late": "trylast=True"}, "Hugging Face"),
        ({"plain": "", "early": "tryfirst=True"}, "early"),
    ],
)
def test_parsers_are_tried_in_pluggys_order(install_plugin, llama, options_by_plugin, winner):
    for name, options in options_by_plugin.items():
        install_plugin(name, RIVAL.format(name=name, options=options))
    assert planner.read_config(llama).format == winner


def test_a_parser_that_imports_from_the_releases_modules_still_works(install_plugin, write):
    install_plugin("old", WRITTEN_FOR_THE_RELEASE)
    assert planner.read_config(write({"old_depth": 32})).model.parameters == LLAMA_PARAMETERS
