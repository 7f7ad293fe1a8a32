import numpy as np
import pytest
from safetensors import safe_open

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.formats import hashing
from hyperpar.reshard import write_plan
from tests.support.shards import cut, data_files, random_array, random_layout, rows, same_bits
from tests.support.world import errors_on, run_world


@pytest.fixture
def tiny_blocks(monkeypatch):
    """So that small tensors span many blocks, and replicas are cut up."""
    monkeypatch.setattr(hashing, "BLOCK_BYTES", 48)
    monkeypatch.setattr(write_plan, "_MIN_TILE_BYTES", 16)


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts_match_numpy_slicing(tmp_path, tiny_blocks, seed):
    rng = np.random.default_rng(seed)
    savers, loaders = (int(size) for size in rng.integers(1, 6, 2))
    arrays = {}
    for index in range(rng.choice([1, 3, 40])):
        shape = tuple(int(length) for length in rng.integers(0 if index % 9 == 8 else 1, 12, rng.integers(0, 5)))
        arrays[f"t{index}"] = random_array(rng, shape, str(rng.choice(list(dtypes.DTYPES))))
    before, after = (
        {name: random_layout(rng, a.shape, size) for name, a in arrays.items()} for size in (savers, loaders)
    )

    def state(layouts, rank, fresh=False):
        return {name: cut(arrays[name], layout[rank], fresh) for name, layout in layouts.items() if layout[rank]}

    def load(rank):
        loaded, expected = hp.load(tmp_path, state(after, rank, fresh=True)), state(after, rank)
        return [name for name in expected if not all(map(same_bits, loaded[name].local, expected[name].local))]

    run_world(savers, lambda rank: hp.save(tmp_path, state(before, rank)))
    assert run_world(loaders, load) == [[]] * loaders
    stored = hp.read(tmp_path)
    assert sorted(stored) == sorted(arrays)
    assert [name for name, array in arrays.items() if not same_bits(stored[name], array)] == []
    assert list(open_checkpoint(tmp_path).find_damage()) == []
    for file in data_files(tmp_path):
        with safe_open(file, "numpy") as opened:
            assert opened.keys()


@pytest.mark.parametrize("dim", [0, 1])
def test_tensors_of_many_real_blocks(tmp_path, dim):
    array = random_array(np.random.default_rng(0), (1500, 1031), "float32")
    run_world(2, lambda rank: hp.save(tmp_path, {"w": rows(array, rank, 2)}))

    def load(rank):
        loaded = hp.load(tmp_path, {"w": rows(np.zeros_like(array), rank, 3, dim)})
        return same_bits(loaded["w"].local, rows(array, rank, 3, dim).local)

    assert run_world(3, load) == [True] * 3
    assert same_bits(hp.read(tmp_path)["w"], array)


def test_five_rows_on_four_ranks_a_scalar_and_an_empty_tensor(tmp_path):
    array = np.arange(10).reshape(5, 2)

    def state(rank):
        start = min(2 * rank, 5)
        shard = hp.Sharded(array[start : start + 2], global_shape=(5, 2), offset=(start, 0))
        return {"w": shard, "scalar": np.array(2.5), "empty": np.zeros((0, 3), np.int8)}

    run_world(4, lambda rank: hp.save(tmp_path, state(rank)))
    stored = hp.read(tmp_path)
    assert same_bits(stored["w"], array)
    assert same_bits(stored["scalar"], np.array(2.5))
    assert same_bits(stored["empty"], np.zeros((0, 3), np.int8))


@pytest.mark.parametrize("sizes", [[1 << 20], [1 << 12] * 200, [600_000, 200_000, *[9000] * 30]])
def test_replicas_are_written_once_and_evenly(tmp_path, sizes):
    state = {f"t{index}": np.full(size, index, np.float32) for index, size in enumerate(sizes)}
    run_world(4, lambda rank: hp.save(tmp_path, state))
    written = [file.stat().st_size for file in data_files(tmp_path)]
    assert len(written) == 4
    assert sum(written) < 1.02 * 4 * sum(sizes)
    assert max(written) < 1.1 * min(written)


def test_data_files_open_with_the_safetensors_library(tmp_path):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    run_world(2, lambda rank: hp.save(tmp_path, {"w": rows(array, rank, 2, dim=1)}))
    with safe_open(data_files(tmp_path)[1], "numpy") as opened:
        assert same_bits(opened.get_tensor("w[0:4, 3:6]"), array[:, 3:])


def test_pipeline_stages_hold_different_names(tmp_path):
    def state(rank, value):
        return {"layers": {f"{rank}": np.full(2, value)}, "head": np.full(3, value) if rank else None, "spare": {}}

    run_world(2, lambda rank: hp.save(tmp_path, state(rank, rank + 1)))
    assert sorted(hp.read(tmp_path)) == ["head", "layers.0", "layers.1", "spare"]
    first, second = run_world(2, lambda rank: hp.load(tmp_path, state(rank, 0)))
    assert (first["head"], first["layers"]["0"].tolist(), second["head"].tolist()) == (None, [1, 1], [2, 2, 2])


def test_a_hole_is_refused(tmp_path):
    def state(rank):
        return {"w": hp.Sharded(np.ones(2), global_shape=(6,), offset=(4 * rank,))}

    for message in errors_on(2, lambda rank: hp.save(tmp_path / "c", state(rank))):
        assert "w has a hole: no rank holds [2:4]" in message
    assert not (tmp_path / "c").exists()


def test_ranks_that_disagree_on_a_shape_are_refused(tmp_path):
    for message in errors_on(3, lambda rank: hp.save(tmp_path, {"w": np.ones(2 + rank // 2, np.int8)})):
        assert "w is int8[2] on ranks 0-1 but int8[3] on rank 2" in message


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (hp.Sharded(np.ones(3), (4,), (2,)), r"offset \[2\] \+ local shape \[3\] = \[5\]"),
        (hp.Sharded(np.ones(3), (4, 1), (0,)), "same number of dims"),
        (hp.Sharded(np.ones(3), (4,), (-1,)), "0 or more"),
        (hp.Sharded(np.ones(3), 3, (0,)), "sequence of integers"),
        (hp.Sharded("text", (4,), (0,)), "expects a tensor"),
        (hp.Sharded([np.ones(3), np.ones(2)], (4,), [(0,), (2,)]), "overlap"),
    ],
)
def test_a_wrong_sharded_is_refused(tmp_path, shard, message):
    with pytest.raises(hp.HyperparError, match=f"w: .*{message}"):
        hp.save(tmp_path, {"w": shard})
