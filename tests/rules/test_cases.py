"""The arrangements that trip other tools, on real processes."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.rules import Flat, Fuse, Interleave, Offset, Pad, Rename, Split, Stack, Transpose, Unstack
from tests.support.shards import rows
from tests.support.world import errors_on, run_world


def numbers(*shape, start=1):
    return np.arange(start, start + np.prod(shape), dtype="float32").reshape(shape)


def stored(path):
    return {name: np.asarray(value).tolist() for name, value in hp.read(path).items()}


def stage(rank, scale=1):
    layers = [{"w": np.full(2, scale * (2 * rank + index + 1.0)), "lr": scale * (rank + 1.0)} for index in range(2)]
    return {"layers": layers}


def test_pipeline_stages_need_their_offsets(tmp_path):
    for message in errors_on(2, lambda rank: hp.save(tmp_path / "refused", stage(rank))):
        assert "layers.0" in message
        assert "rules=" in message

    def job(rank):
        rules = [Offset("layers.{i}", by=2 * rank)]
        hp.save(tmp_path, stage(rank), rules=rules)
        return hp.load(tmp_path, stage(rank, 0), rules=rules)

    for rank, loaded in enumerate(run_world(2, job)):
        np.testing.assert_equal(loaded, stage(rank))
    assert [stored(tmp_path)[f"layers.{index}.w"][0] for index in range(4)] == [1, 2, 3, 4]
    assert [stored(tmp_path)[f"layers.{index}.lr"] for index in range(4)] == [1, 1, 2, 2]


def test_stages_fill_one_stacked_tensor_and_scan_stages_read_it(tmp_path):
    def job(rank):
        layers = [numbers(4, 3)[2 * rank + index] for index in range(2)]
        place = [Offset("layers.{i}", by=2 * rank), Stack("layers.{i}", "layers", count=4)]
        hp.save(tmp_path, {"layers": layers}, rules=place)
        scanned = {"layers": np.zeros((2, 3), "float32")}
        return hp.load(tmp_path, scanned, rules=[Unstack("layers", "layers.{i}"), *place])["layers"]

    np.testing.assert_array_equal(np.concatenate(run_world(2, job)), numbers(4, 3))
    assert stored(tmp_path) == {"layers": numbers(4, 3).tolist()}


@pytest.mark.parametrize(
    ("sizes", "groups", "held"),
    [
        ((1, 1), 2, [0, 1, 4, 5, 2, 3, 6, 7]),
        ((8, 2, 2), 2, [0, 1, 2, 3, 8, 10, 4, 5, 6, 7, 9, 11]),
        ((8, 4, 4), 4, [0, 1, 8, 12, 2, 3, 9, 13, 4, 5, 10, 14, 6, 7, 11, 15]),
    ],
    ids=["gate-up", "qkv by rank", "qkv by key-value head"],
)
def test_fused_parts_go_from_two_ranks_to_one_in_order(tmp_path, sizes, groups, held):
    whole = {"model": numbers(len(held), 3), "mu": numbers(len(held), 3, start=100)}
    names = ["a", "b", "c"][: len(sizes)]

    def job(rank):
        state = {key: {"fused": {"weight": rows(array[held], rank, 2)}} for key, array in whole.items()}
        hp.save(tmp_path / "fused", state, rules=[Interleave("fused", sizes, groups=groups)])
        hp.save(tmp_path / "apart", state, rules=[Split("fused", names, sizes, groups=groups)])

    run_world(2, job)
    for path, rules in (("fused", []), ("apart", [Split("fused", names, sizes)])):
        state = {key: {"fused": {"weight": np.zeros_like(array)}} for key, array in whole.items()}
        hp.load(tmp_path / path, state, rules=rules)
        np.testing.assert_equal({key: part["fused"]["weight"] for key, part in state.items()}, whole)
    apart = {key: np.zeros_like(array) for key, array in hp.read(tmp_path / "apart").items()}
    hp.load(tmp_path / "fused", apart, rules=[Fuse(names, "fused")])
    np.testing.assert_array_equal(np.concatenate([apart[f"mu.{name}.weight"] for name in names]), whole["mu"])


def test_padded_vocabulary(tmp_path):
    rules = [Pad("embedding", 13)]
    run_world(2, lambda rank: hp.save(tmp_path, {"embedding": rows(numbers(14, 2), rank, 2)}, rules=rules))
    assert stored(tmp_path) == {"embedding": numbers(13, 2).tolist()}

    def load(rank):
        return hp.load(tmp_path, {"embedding": rows(-numbers(24, 2), rank, 3)}, rules=rules)["embedding"].local

    np.testing.assert_array_equal(np.concatenate(run_world(3, load)), np.pad(numbers(13, 2), ((0, 11), (0, 0))))


def test_flat_buffer_from_two_ranks_to_three(tmp_path):
    rules = [Flat("buffer", [("a", [5]), ("b", [2, 3])], padding=2)]
    run_world(2, lambda rank: hp.save(tmp_path, {"buffer": rows(numbers(12), rank, 2)}, rules=rules))
    assert stored(tmp_path) == {"a": [1, 2, 3, 4, 5], "b": [[6, 7, 8], [9, 10, 11]]}

    def load(rank):
        return hp.load(tmp_path, {"buffer": rows(-numbers(12), rank, 3)}, rules=rules)["buffer"].local.tolist()

    assert run_world(3, load) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 0]]


def test_a_flat_buffer_never_drops_a_forgotten_part(tmp_path):
    with pytest.raises(hp.HyperparError, match=r"take 5 elements .* buffer has 12"):
        hp.save(tmp_path, {"buffer": numbers(12)}, rules=[Flat("buffer", [("a", [5])], padding=2)])


def test_a_rule_is_reported_only_if_it_matches_on_no_rank(tmp_path):
    rules = [Rename("first", "a"), Rename("second", "b"), Transpose("thrid")]
    hp.save(tmp_path, {"a": numbers(2), "b": numbers(2)})

    def job(rank):
        reports = []
        hp.load(tmp_path, {["first", "second"][rank]: numbers(2)}, rules=rules, on_report=reports.append)
        return reports[0].notes

    assert run_world(2, job) == [("the rule Transpose('thrid') matches nothing in the state",)] * 2


def test_per_rank_values_are_renamed(tmp_path):
    def job(rank):
        hp.save(tmp_path, {"cursor": hp.PerRank(rank + 5), "position": hp.PerRank(rank)})
        swap, reports = [Rename("a", "position"), Rename("b", "cursor")], []
        state = hp.load(tmp_path, {"a": hp.PerRank(None), "b": hp.PerRank(None)}, rules=swap, on_report=reports.append)
        hp.save(tmp_path / "again", state, rules=swap)
        assert reports[0].renamed == {"a": ("position",), "b": ("cursor",)}
        return state["a"].value, state["b"].value

    assert run_world(2, job) == [(0, 5), (1, 6)]
    assert hp.read(tmp_path / "again")["cursor"] == [5, 6]
