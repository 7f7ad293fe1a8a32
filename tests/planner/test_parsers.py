"""Each format gives the same model, and says what is wrong with a file."""

import csv
import json

import pytest

import hyperpar as hp
from hyperpar import planner
from hyperpar.planner.partition import offsets, partitions_of
from hyperpar.planner.settings import complete_run

LLAMA_PARAMETERS = 8_030_261_248
SCRIPT = """#!/bin/bash
touch ran
TP=${TP:-2}; PP=2   # --num-layers 1
NODES=$((TP * PP / 2))
MODEL=(
    --num-layers 32  # all of them
    --hidden-size=4096 --ffn-hidden-size 14336
)
ARGS="--num-attention-heads 32 --group-query-attention --num-query-groups 8 \\
    --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope"
UNUSED="--num-layers 2"
ARGS="$ARGS --untie-embeddings-and-output-weights --padded-vocab-size 128256 --save $(date +%s)"
torchrun --nproc_per_node 8 --nnodes $NODES pretrain.py "${MODEL[@]}" $ARGS \\
    --tensor-model-parallel-size ${TP} --pipeline-model-parallel-size $PP --seq-length 8192 --bf16 | tee log
"""
SAME_MODEL = {
    "train.sh": SCRIPT,
    "train.yaml": """
parallel_config: {model_parallel: 2, pipeline_stage: 2}
model:
  model_config: {num_layers: 32, hidden_size: 4096, num_heads: 32, n_kv_heads: 8, vocab_size: 128256,
                 ffn_dim_multiplier: 1.3, multiple_of: 1024, seq_length: 8192, offset: [1, -1]}
""",
    "train.toml": """
[model]
name = "llama3"
flavor = "8B"
[training]
seq_len = 8192
[parallelism]
tensor_parallel_degree = 2
pipeline_parallel_degree = 2
""",
    "train.yml": """
base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 8
base_mlp_dim: 14336
base_num_decoder_layers: 32
vocab_size: 128_256
max_target_length: 8192
ici_tensor_parallelism: 2
dcn_pipeline_parallelism: 2
""",
    "train.json": """\ufeff{ // a comment\r
  "num_layers": "32", "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32,\r
  "num_query_groups": 8, "vocab_size": 128256, "tmp": {"tp": 2, "pp": 2, "seqlen": 8192,},\r
}""",
}
LAYER = {"hidden_size": 64, "ffn_hidden_size": 128, "num_attention_heads": 4}
SHRINKING_PROJECTOR = {"vit_hidden_size": 64, "llm_hidden_size": 64, "downsample_ratio": 2}


def multimodal(decoder=(), encoder=(), **tmp):
    vision = {"vision_projector": {"hidden_size": 64, "ffn_hidden_size": 64}}
    vision["vision_encoder"] = {"model_id": "same", "num_layers": 6, "freeze": True, **LAYER, **dict(encoder)}
    text = {"model_id": "same", "num_layers": 28, "vocab_size": 100, **LAYER, **dict(decoder)}
    return {"model_id": "whole", "text_decoder": text, "image_encoder": vision, "tmp": tmp}


def placed(path):
    config = planner.read_config(path)
    return partitions_of(config.model, complete_run(config.model, config.settings)[0])


@pytest.mark.parametrize("name", SAME_MODEL)
def test_every_format_gives_the_same_model(write, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = planner.read_config(write(SAME_MODEL[name], name))
    assert config.model.parameters == LLAMA_PARAMETERS
    assert [config.settings[key] for key in ("tp", "pp", "seq_len")] == [2, 2, 8192]
    assert config.settings.get("devices") == (16 if name == "train.sh" else None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("setting", ["TP=$(nproc)", "if [ $BIG ]; then TP=8; fi"])
def test_a_value_that_a_script_does_not_settle_is_not_guessed(write, setting):
    with pytest.raises(hp.HyperparError, match=r"tensor-model-parallel-size depends on .* --set"):
        planner.read_config(write(SCRIPT.replace("NODES=", f"{setting}\nNODES="), "train.sh"))


def test_modules_are_in_data_order_and_keep_their_layers(write):
    path = write(multimodal({"pipeline_num_layers": [13, 15]}, {"pipeline_num_layers": [4, 2]}, pp=2, vpp=2))
    modules = planner.read_config(path).model.modules
    assert [module.name for module in modules] == ["vision_encoder", "vision_projector", "text_decoder"]
    assert placed(path) == [((2, 1), (2, 1)), ((0, 0), (0, 1)), ((7, 8), (6, 7))]
    assert offsets(placed(path)[2]) == ((0, 1), (-1, 0))


def test_a_missing_partition_is_completed(write):
    assert placed(write(multimodal(pp=3))) == [((6, 0, 0),), ((1, 0, 0),), ((9, 10, 9),)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (multimodal({"pipeline_num_layers": [13, 14]}), "28 layers in all, not 27"),
        (multimodal({"pipeline_num_layers": [14, 14]}, pp=4), "is not for pp 4"),
        (
            multimodal({"vocab_size": None}),
            r"config.json has no text_decoder.vocab_size; pass --set text_decoder.vocab",
        ),
        (multimodal({"hidden_size": 0}), "hidden_size is 0, expected a whole number"),
        (multimodal({"num_layers": 10**9}), "the limit is 10000"),
        (multimodal({"tensor_model_parallel_size": 2}, tp=4), "conflicting parallel sizes"),
        (multimodal({"ffn_hidden_size": None, "vocab_size": None}), "is a stub"),
        (
            multimodal() | {"vision_projector": {"model_id": "mlp", **SHRINKING_PROJECTOR}},
            "downsample_ratio is 2, expected a fraction",
        ),
        ('{"num_layers": 2, "num_layers": 3, "hidden_size": 4}', "is given twice"),
        ('{"num_layers": 2', "not valid JSON"),
        ('{"name": 1}', "none of the known formats"),
    ],
)
def test_faults_are_named(write, config, message):
    with pytest.raises(hp.HyperparError, match=message):
        placed(write(config))


def test_yaml_aliases_that_multiply_are_refused(write):
    levels = [f"k{n}: &k{n} {{{', '.join(f'{key}: *k{n - 1}' for key in 'abcdefgh')}}}" for n in range(1, 14)]
    with pytest.raises(hp.HyperparError, match="limit of 1000 tables"):
        planner.read_config(write("\n".join(["k0: &k0 {a: 1}", *levels]), "many.yaml"))


def test_a_part_without_sizes_is_listed_until_it_is_given_them(write, run):
    path = write(multimodal(encoder={"ffn_hidden_size": None}))
    described = json.loads(run("describe", path, "--json").stdout)
    assert (described["modules"][0]["layers"], described["modules"][0]["parameters"]) == (6, None)
    assert "not costed" in run("estimate", path, "--hardware", "h100-80gb").stdout
    completed = run("describe", path, "--json", "--set", "image_encoder.vision_encoder.ffn_hidden_size=128")
    assert json.loads(completed.stdout)["uncosted"] == {}


def test_published_parameter_counts_are_exact(data):
    with open(data / "configs/hf/params.csv") as file:
        for row in csv.DictReader(file):
            assert planner.read_config(data / "configs/hf" / row["file"]).model.parameters == int(row["total_params"])


def test_every_published_config_is_estimated_or_called_a_stub(data, run):
    paths = [path for path in data.glob("configs/*/*") if path.suffix != ".csv"]
    results = {path.name: run("estimate", path, "--hardware", "H100", "--json") for path in paths}
    refused = {name: result.stderr for name, result in results.items() if result.exit_code}
    assert len(refused) == 3, refused
    assert all("is a stub" in message for message in refused.values())


@pytest.mark.parametrize(
    ("name", "overrides", "shard"),
    [
        ("train.yml", {}, None),
        ("train.yml", {"ici_fsdp_parallelism": 1, "ici_data_parallelism": -1}, 1),
        ("train.yml", {"ici_fsdp_parallelism": 4, "dcn_data_parallelism": 4}, 4),
        ("train.yml", {"dcn_data_parallelism": -1, "num_slices": 4}, 8),
        ("train.toml", {"parallelism.data_parallel_replicate_degree": 8}, 2),
        ("train.sh", {"num-distributed-optimizer-instances": 4}, 4),
    ],
)
def test_replicated_state_is_not_taken_for_sharded(write, name, overrides, shard):
    config = planner.read_config(write(SAME_MODEL[name], name), overrides=overrides)
    run, _ = complete_run(config.model, {**config.settings, "devices": 64})
    assert (run.dp, run.dp_shard) == (16, shard)
