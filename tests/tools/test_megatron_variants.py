"""Forms of Megatron's checkpoints that the installed release does not write, built after its other releases."""

import io
import json
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import hyperpar as hp
from hyperpar.checkpoint.rules import Merge
from hyperpar.errors import DamagedError, UnsupportedFormatError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STACK = torch.arange(48.0).reshape(2, 4, 6)


def save_torch_dist(folder, entries, common=None):
    dcp.save(entries, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    if common is not None:
        torch.save(common, folder / "common.pt")


def save_rank(folder, name, entries, **arguments):
    (folder / name).mkdir(parents=True)
    args = {"args": Namespace(**{"tensor_model_parallel_size": 1} | arguments)} if arguments else {}
    torch.save({"iteration": 5, **args, **entries}, folder / name / "model_optim_rng.pt")


@pytest.mark.parametrize("records_shape", [True, False])
def test_slots_that_were_flattened_block_by_block(tmp_path, records_shape):
    """Two tensor-parallel ranks had three columns of each layer."""
    blocks = STACK.reshape(2, 1, 4, 2, 3).transpose(2, 3).reshape(2, 1, 2, 12)
    slot = "optimizer.state.exp_avg.decoder.layers.w"
    groups = [{"lr": 0.1, "step": 3, "bias_correction": True}]
    common = {"iteration": 4, "optimizer": {"optimizer": {"param_groups": groups}, "grad_scaler": {"scale": 8.0}}}
    save_torch_dist(tmp_path, {"decoder.layers.w": STACK, slot: blocks}, common)
    if records_shape:
        metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
        metadata.mcore_data = {slot: {"nd_reformulated_orig_global_shape": (2, 4, 6)}}
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    contents = hp.read(tmp_path)
    assert np.array_equal(contents["optimizer.exp_avg.decoder.layers.1.w"], STACK[1])
    assert (contents["step"], contents["optimizer.step.decoder.layers.1.w"], contents["scaler.scale"]) == (4, 3, 8)


def test_the_common_state_may_be_an_object_of_the_checkpoint(tmp_path):
    common = {"iteration": 4, "args": Namespace(consumed_train_samples=32)}
    entries = {"decoder.layers.w": STACK, "common_state/shard_0_1": [common]}
    entries["decoder.layers._extra_state/shard_1_2"] = [io.BytesIO(b"fp8")]
    save_torch_dist(tmp_path, entries)
    state = {"model": {f"decoder.layers.{number}.w": torch.zeros(4, 6) for number in range(2)}, "data": {"samples": 0}}
    state = hp.load(tmp_path, state)
    assert torch.equal(state["model"]["decoder.layers.1.w"], STACK[1])
    assert state["data"]["samples"] == 32


def test_zarr_is_found_and_refused(tmp_path):
    (tmp_path / "iter_0000004").mkdir()
    (tmp_path / "iter_0000004/metadata.json").write_text('{"sharded_backend": "zarr"}')
    torch.save({}, tmp_path / "iter_0000004/common.pt")
    with pytest.raises(UnsupportedFormatError, match="--ckpt-format torch_dist"):
        hp.Checkpointer(tmp_path).resume({"model": {}})


def test_a_model_from_before_megatron_core_without_args(tmp_path, caplog):
    for stage in range(2):
        for rank in range(2):
            layer = {"layers.0.w": STACK[stage].chunk(2, 1)[rank].clone()}
            save_rank(tmp_path, f"mp_rank_0{rank}_00{stage}", {"model": {"language_model": {"encoder": layer}}})
    contents = hp.read(tmp_path, rules=[Merge("w", 1)])
    assert np.array_equal(contents["model.language_model.encoder.layers.1.w"], STACK[1])
    weights = {f"language_model.encoder.layers.{number}.w": torch.zeros(4, 6) for number in range(2)}
    hp.load(tmp_path, {"model": weights}, rules=[Merge("w", 1)])
    assert "has no args" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "own_layers", "expected"),
    [
        ({"num_layers": 3}, [[[0]], [[0, 1]]], [0, 1, 2]),
        ({"num_layers": 4, "noop_layers": "1,2"}, [[[0]], [[1]]], [0, 3]),
        ({"num_layers": 4}, [[[0], [0]], [[0], [0]]], [0, 2, 1, 3]),
        ({"num_layers": 4, "schedules_method": "dualpipev"}, [[[0], [0]], [[0], [0]]], [0, 3, 1, 2]),
    ],
)
def test_layers_are_renumbered(tmp_path, arguments, own_layers, expected):
    numbers = iter(expected)
    for stage, chunks in enumerate(own_layers):
        models = {
            f"model{chunk}": {f"decoder.layers.{own}.w": torch.tensor([next(numbers)]) for own in layers}
            for chunk, layers in enumerate(chunks)
        }
        save_rank(tmp_path, f"mp_rank_00_00{stage}", models, pipeline_model_parallel_size=2, **arguments)
    contents = hp.read(tmp_path)
    found = {name: contents[name].item() for name in contents if name.startswith("model.")}
    assert found == {f"model.decoder.layers.{number}.w": number for number in expected}


def test_grouped_experts_on_fewer_tensor_parallel_ranks(tmp_path):
    experts = torch.arange(96.0).reshape(4, 4, 6)
    sizes = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    for rank, own in enumerate(experts.chunk(2)):
        model = {"mlp.experts.weight1": own.reshape(4, 12).clone(), "mlp.experts.weight2": own.reshape(8, 6).clone()}
        model |= {f"mlp.experts.linear_fc1.weight{number}": own[number].clone() for number in range(2)}
        save_rank(tmp_path, f"mp_rank_0{rank}_00{rank}", {"model": model}, num_experts=4, **sizes)
    contents = hp.read(tmp_path)
    for name in "local_experts.3.weight1", "local_experts.3.weight2", "linear_fc1.weight3":
        assert np.array_equal(contents[f"model.mlp.experts.{name}"], experts[3])


def test_a_distributed_optimizer_with_separate_buckets(tmp_path):
    model = {"a.weight": STACK[0].bfloat16(), "b.weight": STACK[1].bfloat16()}
    optimizer = {"optimizer": {"param_groups": [{"lr": 0.1, "step": 5}]}}
    save_rank(tmp_path, "mp_rank_00", {"model": model, "optimizer": optimizer}, num_layers=1)
    buckets = [torch.cat([STACK[number].flatten(), torch.zeros(8)]) for number in (1, 0)]
    buffer = {"param": buckets, "exp_avg": [-bucket for bucket in buckets]}
    torch.save({0: {torch.bfloat16: buffer}}, tmp_path / "mp_rank_00/distrib_optim.pt")
    assert np.array_equal(hp.read(tmp_path)["optimizer.exp_avg.a.weight"], -STACK[0])


def test_folders_of_different_iterations_are_refused(tmp_path):
    for rank in range(2):
        entries = {"model": {"w": torch.ones(2)}, "iteration": rank}
        save_rank(tmp_path, f"mp_rank_0{rank}", entries, tensor_model_parallel_size=2)
    with pytest.raises(DamagedError, match="mp_rank_01 is of iteration 1"):
        hp.read(tmp_path)
