"""Megatron-Core's sharded state dicts."""

import sys
from pathlib import Path

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import InvalidValueError
from hyperpar.testing import run_ranks

torch = pytest.importorskip("torch")
mapping = pytest.importorskip("megatron.core.dist_checkpointing.mapping")


def layer(number, data, key="layers.weight", **options):
    return mapping.ShardedTensor.from_rank_offsets(key, data, (0, number, 2), prepend_axis_num=1, **options)


def test_a_gpt_moves_between_tensor_and_pipeline_parallelism(tmp_path):
    for phase, tensor_parallel, pipeline_parallel in ("save", 2, 1), ("load", 2, 2):
        script = Path(__file__).with_name("job_megatron.py")
        command = [sys.executable, script, phase, tmp_path, str(tensor_parallel), str(pipeline_parallel)]
        outputs = run_ranks(command, tensor_parallel * pipeline_parallel, timeout=280)
        assert {output.split()[-1] for output in outputs} == {"passed"}
    first, second = hp.read(tmp_path / "gpt"), hp.read(tmp_path / "again")
    assert first["model.decoder.layers.mlp.linear_fc1.weight"].shape == (4, 128, 16)
    assert np.array_equal(first["flat"], np.arange(24).reshape(4, 6))
    assert set(first) == set(second)
    assert all(np.array_equal(first[name], second[name]) for name in first)


def test_layers_that_share_a_key_load_into_one_plain_tensor(tmp_path):
    chunks = [{"layers.0.weight": layer(number, torch.full((3,), number + 1.0))} for number in range(2)]
    moments = {number: {"exp_avg": layer(number, torch.ones(3), "optimizer.exp_avg.weight")} for number in range(2)}
    hp.save(tmp_path / "c", {"model": chunks, "optimizer": {"state": moments}})
    plain = {"model": {"layers.weight": torch.zeros(2, 3)}, "optimizer": {"exp_avg.weight": torch.zeros(2, 3)}}
    hp.load(tmp_path / "c", plain)
    assert plain["model"]["layers.weight"].tolist() == [[1] * 3, [2] * 3]
    hp.convert(tmp_path / "c", tmp_path / "exported", to="dcp")
    assert hp.read(tmp_path / "exported")["model.layers.weight"].shape == (2, 3)


def test_the_main_replica_is_saved_and_every_replica_is_loaded(tmp_path):
    def tied(main, other):
        return {
            "output": mapping.ShardedTensor.from_rank_offsets("embedding", other, replica_id=(1, 0)),
            "embedding": mapping.ShardedTensor.from_rank_offsets("embedding", main),
        }

    hp.save(tmp_path / "c", tied(torch.ones(2), torch.zeros(2)))
    main, other = torch.zeros(2), torch.zeros(2)
    hp.load(tmp_path / "c", tied(main, other))
    assert main.tolist() == other.tolist() == [1, 1]


def test_two_main_replicas_are_refused(tmp_path):
    first, second = ({"a": layer(0, torch.ones(3)), "b": layer(1, torch.ones(3))} for _ in range(2))
    with pytest.raises(InvalidValueError, match="both the main replica"):
        hp.save(tmp_path / "c", {"models": [first, second]})
    hp.save(tmp_path / "c", {"model": first, "average": second})
    assert set(hp.read(tmp_path / "c")) == {"model.layers.weight", "average.layers.weight"}


def test_a_factory_that_copies_is_merged_back(tmp_path):
    def doubling(data):
        def build(key, tensor, replica_id, flattened_range):
            return {"doubled": mapping.ShardedTensor.from_rank_offsets(key, tensor * 2)}

        return {"w": mapping.ShardedTensorFactory("w", data, build, lambda parts: parts["doubled"] / 2)}

    hp.save(tmp_path / "c", doubling(torch.ones(2)))
    target = torch.nn.Parameter(torch.zeros(2))
    hp.load(tmp_path / "c", doubling(target))
    assert target.tolist() == [1, 1]


def test_a_shard_without_data_is_refused_until_it_has_some(tmp_path):
    hp.save(tmp_path / "c", {"w": torch.ones(2)})
    target = mapping.ShardedTensor.from_rank_offsets("w", torch.zeros(2)).without_data()
    with pytest.raises(InvalidValueError, match="init_data"):
        hp.load(tmp_path / "c", {"w": target})
    target.init_data("cpu")
    hp.load(tmp_path / "c", {"w": target})
    assert target.data.tolist() == [1, 1]
