"""Each of transformers' conversion operations, in a table that a user registers. Its own result is the oracle."""

import pytest
import safetensors.torch
import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as ops
from transformers.core_model_loading import WeightConverter, WeightRenaming

import hyperpar as hp
from hyperpar.errors import InvalidValueError
from hyperpar_transformers import internals, operations
from tests.tools.tiny_models import assert_same_weights, contents, published_contents, randomized, tiny

SHAPES = {
    "q": (12, 5),
    "k": (12, 5),
    "v": (6, 5),
    "wide": (4, 6, 10),
    "twin": (4, 6, 10),
    "narrow": (4, 2, 10),
    "query": (3, 4, 5),
    "patch": (5, 12),
}


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own_family"
    num_attention_heads: int = 2
    vocab_size: int = 16
    unpadded_vocab_size: int = 12
    part_count: int = 3


class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        layers = [torch.nn.ParameterDict({name: torch.zeros(own) for name, own in SHAPES.items()}) for _ in range(3)]
        self.layers = torch.nn.ModuleList(layers)
        self.post_init()


class Doubled(ops.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **options):
        return {target_patterns[0]: 2 * input_dict[source_patterns[0]][0]}


@pytest.fixture
def register(monkeypatch):
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    tables = dict(conversion_mapping._checkpoint_conversion_mapping_cache)
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", tables)
    monkeypatch.setattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", set())

    def register_table(*table, family="own_family"):
        conversion_mapping.register_checkpoint_conversion_mapping(family, list(table), overwrite=True)

    return register_table


def own_model(seed):
    return randomized(OwnModel(OwnConfig()), seed)


def load(path, model):
    reports = []
    hp.load(path, model, rules="auto", on_report=reports.append)
    return reports[0]


ROPE = ops.PermuteForRope(permute_layer_names=["q"])
TABLES = {
    "chunk and rope": [WeightConverter(".fused", [".q", ".k"], [ops.Chunk(0), ROPE])],
    "inverse rope": [WeightConverter(".wq", ".q", [ops.PermuteForRope(inverse=True)])],
    "uneven split": [WeightConverter(".fused", [".v", ".k"], [ops.Split(0)])],
    "uneven concatenation": [WeightConverter([".a", ".b"], ".q", [ops.Concatenate(-1)])],
    "shards": [WeightConverter(".shard_*.rows", ".q", [ops.Concatenate(0, "part_count")])],
    "lists": [WeightConverter([".a.*.w", ".b.*.w"], ".wide", [ops.MergeModulelist(0), ops.Concatenate(2)])],
    "transposed list": [WeightConverter(".a.*.w", ".wide", [ops.MergeModulelist(0), ops.Transpose(1, 2)])],
    "interleave": [WeightConverter(".both", [".wide", ".twin"], [ops.Interleave(1), ops.Chunk(1)])],
    "convolution": [WeightConverter(".kernel", ".patch", [ops.Conv3dToLinear(3, (1, 2, 2))])],
    "padding": [WeightConverter(".q", ".q", [ops.Inkling2UnpadVocab()])],
    "queries": [WeightConverter([".outer", ".inner"], ".query", [ops.Inkling2LoopMergeMessageQueries()])],
    "two kinds of experts": [
        WeightConverter([".a.*.w", ".b.*.w"], [".wide", ".narrow"], [ops.ErnieFuseAndSplitTextVisionExperts()])
    ],
    "one layer": [WeightRenaming("blocks.last", "layers.2")],
}


@pytest.mark.parametrize("table", TABLES)
def test_an_operation_becomes_rules(table, register, tmp_path):
    register(*TABLES[table])
    original = own_model(seed=0)
    original.save_pretrained(tmp_path / "published")
    hp.save(tmp_path / "saved", original, rules="auto")
    assert contents(tmp_path / "saved") == published_contents(tmp_path / "published")

    hp.save(tmp_path / "in_memory", original)
    for source, has_rules in [("published", True), ("in_memory", False)]:
        model = own_model(seed=1)
        assert bool(load(tmp_path / source, model).rules) == has_rules
        assert_same_weights(model, original)


def test_names_that_swap_and_leave_no_trace_are_noted(register, tmp_path):
    swap = [WeightConverter(".q", ".k", [ops.Interleave(0)]), WeightConverter(".k", ".q", [ops.Interleave(0)])]
    register(*swap)
    original = own_model(seed=0)
    original.save_pretrained(tmp_path / "published")
    model = own_model(seed=1)
    assert "is taken to be as published" in load(tmp_path / "published", model).notes[0]
    assert_same_weights(model, original)


def test_a_conversion_does_not_convert_twice(register, tmp_path):
    register(WeightConverter("up_proj.weight", "up_proj.weight", [ops.Transpose()]), family="llama")
    model = tiny("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "published")
    assert not hp.convert(tmp_path / "published", tmp_path / "again", rules="auto").rules
    hp.save(tmp_path / "plain", model)
    assert "taken to be as in memory" in hp.convert(tmp_path / "plain", tmp_path / "converted", rules="auto").notes[0]
    assert contents(tmp_path / "converted") == published_contents(tmp_path / "published")


def test_parts_are_as_long_as_the_files_have_them(register, tmp_path):
    register(WeightConverter([".a", ".b"], ".q", [ops.Concatenate(0)]))
    original = own_model(seed=0)
    files = dict(original.state_dict())
    for layer in range(3):
        files[f"layers.{layer}.a"], files[f"layers.{layer}.b"] = files.pop(f"layers.{layer}.q").clone().split([9, 3])
    safetensors.torch.save_file(files, tmp_path / "model.safetensors")
    model = own_model(seed=1)
    load(tmp_path, model)
    assert_same_weights(model, original)


def test_a_transpose_that_goes_by_the_shape(register, tmp_path):
    register(WeightConverter(".wide", ".wide", [ops.Transpose(1, 2, check_dims=True)]))
    original = own_model(seed=0)
    files = {
        name: own.mT.contiguous() if name.endswith(".wide") else own for name, own in original.state_dict().items()
    }
    safetensors.torch.save_file(files, tmp_path / "model.safetensors")
    model = own_model(seed=1)
    load(tmp_path, model)
    assert_same_weights(model, original)


def test_an_operation_without_a_box_form_is_named(register, tmp_path):
    register(WeightConverter(".half", ".q", [Doubled()]))
    files = {
        name.replace(".q", ".half") if name.endswith(".q") else name: own
        for name, own in own_model(0).state_dict().items()
    }
    own_model(seed=0).config.save_pretrained(tmp_path / "published")
    safetensors.torch.save_file(files, tmp_path / "published" / "model.safetensors")
    with pytest.raises(InvalidValueError, match=r"layers\.0\.q of layers\.0\.half with Doubled"):
        load(tmp_path / "published", own_model(seed=1))

    original = OwnModel.from_pretrained(tmp_path / "published")
    with pytest.raises(InvalidValueError, match="with Doubled"):
        hp.save(tmp_path / "saved", original, rules="auto")
    hp.save(tmp_path / "saved", original)
    model = own_model(seed=1)
    load(tmp_path / "saved", model)
    assert_same_weights(model, original)


def test_a_save_follows_a_table_that_has_changed(register, tmp_path):
    model = own_model(seed=0)
    for name in ("first", "second"):
        register(WeightRenaming(name, "layers"))
        hp.save(tmp_path / name, model, rules="auto")
        assert f"{name}.0.q" in hp.read(tmp_path / name)


def test_every_basic_operation_of_transformers_has_its_box_form():
    classes = [own for own in ops.ConversionOps.__subclasses__() if own.__module__ == ops.__name__]
    # The rest only reverse one of these, or a quantizer's, and so are in no table.
    reverses = {"_IdentityOp", "SplitModulelist", "ErnieSplitAndDecoupleTextVisionExperts"}
    assert {own.__name__ for own in classes} - reverses == set(operations._UNDOING)


def test_the_private_attributes_are_where_they_were(tmp_path):
    """Each is read with a default, so its loss would otherwise go unseen."""
    bart = tiny("BartForConditionalGeneration")
    assert internals.declared_ties(bart)["lm_head.weight"] == "model.shared.weight"
    assert "lm_head.weight" in internals.alias_patterns(bart)
    assert internals.absent_patterns(bart) == ["final_logits_bias"]
    assert r"rotary_emb\.inv_freq" in internals.spare_patterns(tiny("LlamaForCausalLM"))

    tiny("MixtralForCausalLM").save_pretrained(tmp_path, save_original_format=False)
    assert internals.transforms_for_saving(transformers.MixtralForCausalLM.from_pretrained(tmp_path), str) == []
    converter = WeightConverter("^a.b", "c", [ops.Chunk()])
    converter.scope_prefix = "inner"
    converter.base_model_prefix = ""
    reverse = internals.reverse(converter)
    assert [reverse.rename_source_key(key)[0] for key in ("inner.c", "inner.x.c", "c")] == [
        "inner.a.b",
        "inner.x.c",
        "c",
    ]
