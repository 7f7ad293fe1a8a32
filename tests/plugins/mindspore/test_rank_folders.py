"""Auto-parallel runs: `rank_N` folders with a strategy, `unified_safetensors`, and MindFormers' steps.

MindSpore's auto-parallel compiler does not run on a CPU. So its own `transform_checkpoints` cuts the slices here, for a
strategy that is written with its own protobuf classes.
"""

import json
import shutil

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.train import node_strategy_pb2

import hyperpar as hp

RANDOM = np.random.default_rng(0)
WEIGHTS = {"weight": (8, 16), "bias": (8,)}
TENSORS = {
    prefix + name: RANDOM.random(shape, "float32")
    for prefix in ("", "adam_m.", "adam_v.")
    for name, shape in WEIGHTS.items()
} | {"global_step": np.array([9], "int32"), "learning_rate": np.array(0.5, "float32")}


def layout(dev_matrix, tensor_map, step=0, size=0):
    shards = {"opt_weight_shard_step": step, "opt_weight_shard_size": size}
    return {"dev_matrix": dev_matrix, "tensor_map": tensor_map, "field": 0, **shards}


def with_slots(**layouts):
    return {prefix + name: own for prefix in ("", "adam_m.", "adam_v.") for name, own in layouts.items()}


STRATEGIES = {
    "tensor": with_slots(weight=layout([2, 2], [1, 0]), bias=layout([2, 2], [0])),
    "transposed": with_slots(weight=layout([2, 2], [0, 1]), bias=layout([4], [-1])),
    "optimizer": with_slots(weight=layout([2, 2], [0, -1], 2, -1), bias=layout([4], [-1], 1, -1)),
    "small groups": with_slots(weight=layout([4, 2], [-1, 0], 2, 2), bias=layout([8], [-1], 1, 4)),
    "inner replicas": with_slots(weight=layout([2, 2, 2], [1, -1], 1, 4), bias=layout([2, 4], [1], 1, 2)),
    "two axes": with_slots(weight=layout([2, 2, 2], [[0, 2], [-1]], 2, 2), bias=layout([8], [-1])),
}


def write_strategy(path, layouts, stage=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        operators = {"MatMul-op0": {"stage": stage, "parallel_strategy": [[1, 1]]}}
        path.write_text(
            json.dumps({"current_stage": stage, "parallel_strategy_item": operators, "parallel_layout_item": layouts})
        )
        return str(path)
    strategy = node_strategy_pb2.ParallelStrategyMap(current_stage=stage)
    strategy.parallel_strategy_item.add(node_name="MatMul-op0").parallel_strategys.stage = stage
    for name, own in layouts.items():
        item = strategy.parallel_layout_item.add(param_name=name).parallel_layouts
        item.dev_matrix.add(dim=own["dev_matrix"])
        for dims in own["tensor_map"] if isinstance(own["tensor_map"][0], list) else [own["tensor_map"]]:
            item.tensor_map.add(dim=dims)
        item.param_split_shape.add()
        item.indices_offset.add()
        for key in ("field", "opt_weight_shard_step", "opt_weight_shard_size"):
            setattr(item, key, own[key])
    path.write_bytes(strategy.SerializeToString())
    return str(path)


def save(path, tensors, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    items = [{"name": name, "data": ms.Tensor(np.array(array))} for name, array in tensors.items()]
    ms.save_checkpoint(items, str(path), format=path.suffix[1:], **options)


def slices(folder, layouts):
    """What each rank would save."""
    save(folder / "whole/rank_0/net.ckpt", TENSORS)
    strategy = write_strategy(folder / "target.ckpt", layouts)
    ms.transform_checkpoints(str(folder / "whole"), str(folder / "cut"), "net", None, strategy)
    count = np.prod(layouts["weight"]["dev_matrix"])
    loaded = [ms.load_checkpoint(str(folder / f"cut/rank_{rank}/net{rank}.ckpt")) for rank in range(count)]
    return [{name: tensor.asnumpy() for name, tensor in own.items()} for own in loaded]


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    return {name: slices(tmp_path_factory.mktemp("cut"), layouts) for name, layouts in STRATEGIES.items()}


def write_ranks(run, ranks, name="net-2_3.ckpt"):
    for rank, tensors in enumerate(ranks):
        save(run / f"rank_{rank}" / name.format(rank=rank), tensors)


def check_is_whole(path, step=9):
    stored = hp.read(path)
    assert stored["step"] == step
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(stored[name], array)
    np.testing.assert_array_equal(stored["optimizer.exp_avg_sq.weight"], TENSORS["adam_v.weight"])


def resume(run):
    model = nn.Dense(16, 8)
    with hp.Checkpointer(run) as checkpoints:
        return checkpoints.resume({"model": model, "optimizer": nn.AdamWeightDecay(model.trainable_params())})


@pytest.mark.parametrize("suffix", ["ckpt", "json"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_slices_are_joined_by_the_strategy(tmp_path, cut, name, suffix):
    write_ranks(tmp_path / "run", cut[name])
    write_strategy(tmp_path / f"run/layout.{suffix}", STRATEGIES[name])
    check_is_whole(tmp_path / "run")


@pytest.mark.parametrize(
    "place", ["src_strategy.ckpt", "strategy/a.ckpt", "run/strategy/a.json", "run/rank_0/strategy.ckpt"]
)
def test_where_the_strategy_may_be(tmp_path, cut, place):
    write_ranks(tmp_path / "run", cut["optimizer"], "net-2_3.safetensors")
    write_strategy(tmp_path / place, STRATEGIES["optimizer"])
    resumed = resume(tmp_path / "run")
    assert resumed.step == 9
    np.testing.assert_array_equal(resumed.state["optimizer"].moments1[0].asnumpy(), TENSORS["adam_m.weight"])
    assert float(resumed.state["optimizer"].learning_rate) == 0.5


def test_what_transform_checkpoints_writes(tmp_path, cut):
    write_ranks(tmp_path / "run", cut["tensor"], "checkpoint_{rank}.ckpt")
    write_strategy(tmp_path / "dst_strategy.ckpt", STRATEGIES["tensor"])
    check_is_whole(tmp_path / "run")
    write_strategy(tmp_path / "src_strategy.ckpt", STRATEGIES["transposed"])
    with pytest.raises(hp.HyperparError, match="different strategies"):
        hp.read(tmp_path / "run")
    shutil.copy(tmp_path / "dst_strategy.ckpt", tmp_path / "run")
    check_is_whole(tmp_path / "run")


@pytest.mark.parametrize("suffix", ["ckpt", "json"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_pipeline_stages(tmp_path, cut, suffix, is_merged):
    for stage, parameter in enumerate(WEIGHTS):
        layouts = {name: own for name, own in STRATEGIES["optimizer"].items() if name.endswith(parameter)}
        for position, tensors in enumerate(cut["optimizer"]):
            rank = 4 * stage + position
            # Older releases also saved the other stage's parameters, untrained and whole.
            stale = {name: 0 * TENSORS[name] for name in STRATEGIES["optimizer"] if name not in layouts}
            save(tmp_path / f"run/rank_{rank}/net-2_3.ckpt", tensors | stale)
            write_strategy(tmp_path / f"strategy/ckpt_strategy_rank_{rank}.{suffix}", layouts, stage)
    if is_merged:
        ms.merge_pipeline_strategys(str(tmp_path / "strategy"), str(tmp_path / f"run/merged.{suffix}"))
    check_is_whole(tmp_path / "run")
    if not is_merged:
        for rank in range(4, 8):
            (tmp_path / f"strategy/ckpt_strategy_rank_{rank}.{suffix}").unlink()
        with pytest.raises(hp.HyperparError, match="describes stage 1"):
            hp.read(tmp_path / "run")


def test_whole_copies_beside_a_strategy_are_not_joined(tmp_path):
    """That is what `integrated_save=True`, the default, writes."""
    write_ranks(tmp_path, [TENSORS] * 4)
    write_strategy(tmp_path / "strategy.ckpt", STRATEGIES["tensor"])
    check_is_whole(tmp_path)


def test_without_redundancy(tmp_path, cut):
    ranks = [dict(tensors) for tensors in cut["tensor"]]
    for rank in (0, 3):
        del ranks[rank]["bias"]
    write_ranks(tmp_path, ranks)
    write_strategy(tmp_path / "strategy.ckpt", STRATEGIES["tensor"])
    check_is_whole(tmp_path)


def test_a_step_that_some_ranks_did_not_finish(tmp_path, cut):
    write_strategy(tmp_path / "strategy.ckpt", STRATEGIES["tensor"])
    write_ranks(tmp_path, [own | {"global_step": np.array([12], "int32")} for own in cut["tensor"][:3]], "net-2_6.ckpt")
    with pytest.raises(hp.HyperparError, match=r"rank_3/net-2_6\.ckpt is missing"):
        resume(tmp_path)
    write_ranks(tmp_path, cut["tensor"])
    assert resume(tmp_path).step == 9


def test_slices_are_never_passed_off_as_the_model(tmp_path, cut):
    write_ranks(tmp_path / "run", cut["tensor"])
    with pytest.raises(hp.HyperparError, match="no strategy file"):
        hp.read(tmp_path / "run")
    for path in ("run/rank_0", "run/rank_0/net-2_3.ckpt"):
        notes = hp.convert(tmp_path / path, tmp_path / "out", to="hf", dry_run=True).notes
        assert any("ONE RANK'S SLICE" in note for note in notes)


def test_replicas_are_compared_but_for_what_each_rank_keeps(tmp_path):
    big = np.arange(1000, dtype="float32")
    ranks = [
        TENSORS | {"big": big.copy(), "bn.moving_mean": np.full(2, rank, "float32"), "loss": rank / 2}
        for rank in range(3)
    ]
    write_ranks(tmp_path / "equal", ranks)
    assert hp.read(tmp_path / "equal")["model.bn.moving_mean"].tolist() == [0, 0]
    ranks[1]["big"][-1] = 0
    write_ranks(tmp_path / "unequal", ranks)
    with pytest.raises(hp.HyperparError, match=r"rank_1/net-2_3\.ckpt differ"):
        hp.read(tmp_path / "unequal")["model.big"]


def test_a_damaged_strategy_never_ends_in_a_bare_exception(tmp_path, cut):
    write_ranks(tmp_path, cut["optimizer"])
    write_strategy(path := tmp_path / "strategy.ckpt", STRATEGIES["optimizer"])
    whole = path.read_bytes()
    refused = 0
    for position in range(60):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 0x85]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            try:
                hp.read(tmp_path)
            except hp.HyperparError:
                refused += 1
    assert refused > 60


def test_unified_safetensors(tmp_path, cut):
    write_ranks(tmp_path / "run", cut["optimizer"], "net-2_3.safetensors")
    strategy = write_strategy(tmp_path / "strategy.ckpt", STRATEGIES["optimizer"])
    ms.unified_safetensors(str(tmp_path / "run"), strategy, str(unified := tmp_path / "unified"))
    assert (unified / "hyper_param.safetensors").exists()
    check_is_whole(unified)
    name_map = unified / "param_name_map.json"
    name_map.write_text(json.dumps(json.loads(name_map.read_text())["weight_map"]))
    check_is_whole(unified)
    (unified / "part0.safetensors").unlink()
    with pytest.raises(hp.HyperparError, match=r"part0\.safetensors is missing"):
        hp.read(unified)


def test_mindformers_older_layout(tmp_path, cut):
    appended = {"step_num": 9, "epoch_num": 5, "loss_scale": 1.0, "global_batch_size": 32}
    write_ranks(
        tmp_path / "checkpoint", [own | appended for own in cut["optimizer"]], "llama_rank_{rank}-5_1.safetensors"
    )
    for rank in range(4):
        write_strategy(tmp_path / f"strategy/ckpt_strategy_rank_{rank}.ckpt", STRATEGIES["optimizer"])
        meta = {"last_epoch": 5, "last_step": 1, "last_ckpt_file": f"llama_rank_{rank}-5_1.safetensors"}
        (tmp_path / f"checkpoint/rank_{rank}/meta.json").write_text(json.dumps(meta))
    for path in (tmp_path, tmp_path / "checkpoint"):
        assert resume(path).step == 9
    assert hp.read(tmp_path)["data.samples"] == 9 * 32


def write_iteration(run, step, ranks):
    """As MindFormers' `save_checkpoint` does, for the strategy called `tensor`."""
    folder = run / f"iteration_{step:08}"
    tensors = {}
    storage = {}
    for rank, own in enumerate(ranks):
        names = {kind: f"llm-{kind}-{rank:07}-{len(ranks):07}.safetensors" for kind in ("model", "opt")}
        save(folder / names["model"], {name: own[name] for name in WEIGHTS})
        save(folder / names["opt"], {name: array for name, array in own.items() if name not in WEIGHTS})
        for name in STRATEGIES["tensor"]:
            grid, number = ([2, 2], rank) if name.endswith("weight") else ([2], rank % 2)
            entry = {"properties": {"dtype": "Float32"}, "axis_fragmentations": grid, "layout": None, "chunk": []}
            entry = tensors.setdefault(name, entry | {"global_shape": TENSORS[name].shape})
            if number == rank:
                entry["chunk"].append({"global_offset": [number], "local_shape": own[name].shape})
            copy = {
                "file_name": names["model" if name in WEIGHTS else "opt"],
                "storage_rank": rank,
                "rank_group": [rank],
            }
            storage.setdefault(str((name, (number,))), []).append(copy)
    (folder / "metadata.json").write_text(json.dumps({"state_dict_metadata": tensors, "storage_data": storage}))
    common = {"epoch_num": 1, "step_num": step, "global_step": step, "loss_scale": None, "global_batch_size": 4}
    (folder / "common.json").write_text(json.dumps(common))
    return folder


def test_mindformers_iterations(tmp_path, cut):
    folder = write_iteration(tmp_path, 9, cut["tensor"])
    write_iteration(tmp_path, 18, cut["tensor"])
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf9\r\n")
    check_is_whole(folder)
    assert hp.read(tmp_path)["data.samples"] == 36
    resumed = resume(tmp_path)
    assert resumed.step == 9
    assert any("iteration_00000018 is passed over" in note for note in resumed.report.notes)
    (folder / "llm-opt-0000002-0000004.safetensors").unlink()
    with pytest.raises(hp.HyperparError, match=r"llm-opt-0000002-0000004\.safetensors is missing"):
        resume(tmp_path)


def test_mindformers_master_copies_and_a_single_device(tmp_path):
    folder = tmp_path / "iteration_00000009"
    save(folder / "model-0000000-0000001.safetensors", {name: TENSORS[name] for name in WEIGHTS})
    slots = {name: array for name, array in TENSORS.items() if name not in WEIGHTS}
    save(folder / "opt-0000000-0000001.safetensors", slots | {"main_param.bias": TENSORS["bias"]})
    assert "optimizer.master_copy.bias" in hp.read(tmp_path)
    assert resume(tmp_path).step == 9


def test_a_step_with_layout_files_is_no_fresh_start(tmp_path):
    write_ranks(tmp_path, [TENSORS] * 2)
    hp.save_layout({rank: {} for rank in range(2)}, tmp_path / "all.layout")
    check_is_whole(tmp_path)
    with pytest.raises(hp.HyperparError, match="one checkpoint of a training run"):
        resume(tmp_path)


def test_a_flipped_bit_in_a_safetensors_file_fails_its_crc(tmp_path):
    # The data lies in the order of the dtypes' sizes, and the CRC goes by name.
    tensors = {"z": np.arange(5.0), "a": np.arange(3, dtype="int8"), "empty": np.zeros(0), "count": np.array(1000)}
    save(path := tmp_path / "a.safetensors", tensors | TENSORS, crc_check=True)
    assert ms.load_checkpoint(str(path), format="safetensors", crc_check=True)
    assert hp.read(path)["z"].tolist() == [0, 1, 2, 3, 4]
    whole = path.read_bytes()
    data_start = 8 + int.from_bytes(whole[:8], "little")
    for position in (data_start, data_start + 30, data_start + 300, len(whole) - 1):
        (tmp_path / "b.safetensors").write_bytes(
            whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        )
        with pytest.raises(hp.HyperparError, match="CRC"):
            hp.read(tmp_path / "b.safetensors")["z"]
