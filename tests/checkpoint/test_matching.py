import numpy as np
import pytest

import hyperpar as hp
from tests.support.shards import data_files
from tests.support.training import Loader
from tests.support.world import errors_on, run_world


def load_with_report(path, state, **options):
    reports = []
    return hp.load(path, state, on_report=reports.append, **options), reports[0]


def test_all_mismatches_are_reported_at_once_and_nothing_changes(tmp_path):
    hp.save(tmp_path, {"fine": np.ones(2), "shape": np.ones(2), "dtype": np.ones(2), "extra": np.ones(2), "step": 3})
    state = {"fine": np.zeros(2), "shape": np.zeros(3), "dtype": np.zeros(2, "f4"), "extras": np.zeros(2), "step": 0}
    with pytest.raises(hp.HyperparError) as raised:
        hp.load(tmp_path, state)
    for line in (
        "shape: the state expects float64[3], the checkpoint has float64[2]",
        "dtype: the state expects float32[2], the checkpoint has float64[2]",
        "extras: missing from the checkpoint (nearest: extra)",
        "extra: stored, but unused",
    ):
        assert line in str(raised.value)
    assert not state["fine"].any()
    assert state["step"] == 0


def test_one_ranks_mismatch_keeps_every_rank_unchanged(tmp_path):
    hp.save(tmp_path, {"w": np.ones(2)})

    def load(rank):
        state = {"w": np.zeros(2 + rank)}
        with pytest.raises(hp.HyperparError, match=r"expects float64\[3\]"):
            hp.load(tmp_path, state)
        return state["w"].any()

    assert run_world(2, load) == [False, False]


def test_a_name_is_unused_only_if_no_rank_wants_it(tmp_path):
    hp.save(tmp_path, {name: np.ones(1) for name in "abc"})
    for message in errors_on(2, lambda rank: hp.load(tmp_path, {"ab"[rank]: np.zeros(1)})):
        assert message.count("but unused") == 1
        assert "c: stored, but unused" in message


def test_partial_loading_is_opt_in_and_reported(tmp_path):
    hp.save(tmp_path, {"a": np.ones(1), "b": np.ones(1)})
    state, report = load_with_report(tmp_path, {"a": np.zeros(1), "c": np.zeros(1)}, strict=False)
    assert (state["a"][0], state["c"][0]) == (1, 0)
    assert (report.exact, report.missing, report.unused) == (("a",), ("c",), ("b",))
    with pytest.raises(hp.HyperparError, match="expects"):
        hp.load(tmp_path, {"a": np.zeros(2)}, strict=False)


def test_ignored_names_are_left_out_on_both_sides(tmp_path):
    hp.save(tmp_path, {"model": {"w": np.ones(1), "head": np.ones(5)}, "optim": {"m": np.ones(1)}})
    state = {"model": {"w": np.zeros(1), "head": np.zeros(2)}}
    state, report = load_with_report(tmp_path, state, ignore=["optim", "*.head"])
    assert (state["model"]["w"][0], state["model"]["head"].any(), report.ignored) == (1, False, ("model.head",))


def test_a_partial_load_that_matches_nothing_suggests_names(tmp_path):
    hp.save(tmp_path, {"net": {"layers.0.weight": np.ones(1), "norm.bias": np.ones(1)}})
    with pytest.raises(hp.HyperparError, match=r"(?s)no name.*nearest: net\.layers\.0\.weight"):
        hp.load(tmp_path, {"model": {"layers.0.weight": np.zeros(1)}}, strict=False)


def test_wrappers_prefixes_are_matched(tmp_path):
    hp.save(tmp_path, {"model": {"module._orig_mod.w": np.ones(1)}})
    state, report = load_with_report(tmp_path, {"model": {"_checkpoint_wrapped_module.w": np.zeros(1)}})
    assert state["model"]["_checkpoint_wrapped_module.w"][0] == 1
    assert report.renamed == {"model._checkpoint_wrapped_module.w": ("model.module._orig_mod.w",)}


def test_an_ambiguous_prefix_is_not_guessed(tmp_path):
    hp.save(tmp_path, {"module.w": np.ones(1), "_orig_mod.w": np.zeros(1)})
    with pytest.raises(hp.HyperparError, match="w: missing"):
        hp.load(tmp_path, {"w": np.zeros(1)})


def test_ties_are_stored_once_and_load_tied_or_not(tmp_path):
    weight = np.arange(100_000.0)
    hp.save(tmp_path, {"embed": weight, "head": weight})
    assert data_files(tmp_path)[0].stat().st_size < 1.01 * weight.nbytes
    apart = hp.load(tmp_path, {"embed": np.zeros_like(weight), "head": np.zeros_like(weight)})
    tied = hp.load(tmp_path, dict.fromkeys(["embed", "head"], np.zeros_like(weight)))
    alone = hp.load(tmp_path, {"head": np.zeros_like(weight)})
    assert tied["embed"] is tied["head"]
    for array in (*apart.values(), *tied.values(), alone["head"], hp.read(tmp_path)["head"]):
        assert np.array_equal(array, weight)


def test_tied_weights_take_equal_values_or_one_name_but_not_different_values(tmp_path):
    for name, state in {"equal": {"a": 1, "b": 1}, "one": {"b": 1}, "different": {"a": 1, "b": 2}}.items():
        hp.save(tmp_path / name, {key: np.full(3, value) for key, value in state.items()})
    for name in ("equal", "one"):
        assert hp.load(tmp_path / name, dict.fromkeys("ab", np.zeros(3, int)))["a"].tolist() == [1, 1, 1]
    tied = dict.fromkeys("ab", np.zeros(3, int))
    with pytest.raises(hp.HyperparError, match="b: it is tied to a"):
        hp.load(tmp_path / "different", tied)
    assert not tied["a"].any()


def test_a_tie_on_one_rank_only_is_no_tie(tmp_path):
    def save(rank):
        a = np.full(1, rank)
        b = a if rank == 0 else np.full(1, 7)
        hp.save(tmp_path, {"a": hp.Sharded(a, (2,), (rank,)), "b": hp.Sharded(b, (2,), (rank,))})

    run_world(2, save)
    assert {name: array.tolist() for name, array in hp.read(tmp_path).items()} == {"a": [0, 1], "b": [0, 7]}


def test_a_counter_may_be_a_number_or_a_tensor(tmp_path):
    hp.save(tmp_path, {"a": 2**33 + 5, "b": np.array(4, np.int32)})
    state = hp.load(tmp_path, {"a": np.array(0), "b": 0})
    assert (state["a"].item(), state["b"], type(state["b"])) == (2**33 + 5, 4, int)
    with pytest.raises(hp.HyperparError, match="does not fit int32"):
        hp.load(tmp_path, {"a": np.array(0, np.int32), "b": 0})


@pytest.mark.parametrize("ignored", ["data", "data.generator"])
def test_an_object_keeps_the_values_that_are_ignored(tmp_path, ignored):
    hp.save(tmp_path, {"w": np.ones(2), "data": Loader(1)})
    loaded = hp.load(tmp_path, {"w": np.zeros(2), "data": Loader(2)}, ignore=[ignored])
    assert loaded["data"].generator.random() == Loader(2).generator.random()
