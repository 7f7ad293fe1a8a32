"""State that grew, with NumPy's arrays; and what a load must leave to other ranks."""

from collections import OrderedDict, namedtuple
from copy import copy
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar.formats import packing
from hyperpar.state import Growing, Kept
from tests.support.growth import *  # noqa: F403
from tests.support.growth import Children, described
from tests.support.holder import Holder
from tests.support.places import load_with_report
from tests.support.shards import edit_manifest, rows
from tests.support.world import run_world


@pytest.fixture
def make():
    return np.array


def test_a_place_for_another_ranks_tensors_stays_empty(tmp_path):
    hp.save(tmp_path, {"layers": [np.ones(1), np.ones(2)], "head": {"w": np.ones(3)}, "history": [np.ones(4)]})

    def job(rank):
        layers = [np.zeros(1), None] if rank == 0 else [None, np.zeros(2)]
        return described(
            hp.load(tmp_path, {"layers": layers, "head": {"w": np.zeros(3)} if rank else {}, "history": []})
        )

    first, second = run_world(2, job)
    assert first == described({"layers": [np.ones(1), None], "head": {}, "history": [np.ones(4)]})
    assert second == described({"layers": [None, np.ones(2)], "head": {"w": np.ones(3)}, "history": [np.ones(4)]})


@pytest.mark.parametrize("options", [{"strict": False}, {"ignore": ["ema", "history"]}], ids=str)
def test_a_partial_load_leaves_empty_places_empty(tmp_path, options):
    hp.save(tmp_path, {"weight": np.ones(1), "ema": np.ones(1), "history": [np.ones(1)]})
    loaded = hp.load(tmp_path, {"weight": np.zeros(1), "ema": None, "history": []}, **options)
    assert described(loaded) == described({"weight": np.ones(1), "ema": None, "history": []})


def test_a_tensor_grows_although_it_is_tied_to_one_that_the_state_has(tmp_path):
    loss = np.ones(1)
    hp.save(tmp_path, {"last": loss, "history": [loss]})
    assert described(hp.load(tmp_path, {"last": np.zeros(1), "history": []})["history"]) == described([loss])


def test_a_tied_tensor_that_takes_the_place_of_none_is_reported(tmp_path):
    weight = np.ones(2)
    hp.save(tmp_path, {"embedding": weight, "head": weight})
    loaded, report = load_with_report(tmp_path, {"embedding": np.zeros(2), "head": None})
    assert described(loaded["head"]) == described(weight)
    assert report.notes[0].startswith("head: it was saved tied to embedding")

    loaded = hp.load(tmp_path, {"embedding": np.zeros(2), "head": None}, ignore=["head"])
    assert described(loaded) == described({"embedding": weight, "head": None})


def test_an_object_is_not_made_of_nothing(tmp_path):
    hp.save(tmp_path, {"step": 1, "ema": Holder({"w": np.ones(1)}), "own": hp.PerRank(1)})
    with pytest.raises(MismatchError, match=r"(?s)(?=.*ema\.w: stored, but unused)(?=.*own: )"):
        hp.load(tmp_path, {"step": 0, "ema": None, "own": None})


@pytest.mark.parametrize("wrap", [dict, Holder])
def test_a_sharded_tensor_needs_a_place(tmp_path, wrap):
    array = np.arange(4)
    run_world(2, lambda rank: hp.save(tmp_path, {"seen": wrap({"step": 1, "all": [rows(array, rank, 2)]})}))
    with pytest.raises(MismatchError, match=r"such as seen\.all\.0: put one of int64\[4\] there, sharded as you want"):
        hp.load(tmp_path, {"seen": wrap({"step": 0, "all": []})})

    def job(rank):
        shard = np.zeros(1, int)
        hp.load(tmp_path, {"seen": wrap({"step": 0, "all": [hp.Sharded(shard, (4,), (rank,))]})})
        return shard.item()

    assert run_world(4, job) == [0, 1, 2, 3]


def test_a_tensor_gives_way_to_none_except_in_a_dict(tmp_path):
    @dataclass
    class Progress:
        best: object

    hp.save(tmp_path, {"progress": Progress(None), "ema": Holder({"shadow": None}), "layer": {"bias": None}})
    state = {"progress": Progress(np.ones(1)), "ema": Holder({"shadow": np.ones(1)}), "layer": {"bias": np.ones(1)}}
    with pytest.raises(MismatchError, match=r"layer\.bias: the state expects"):
        hp.load(tmp_path, state)
    _, report = load_with_report(tmp_path, state, ignore=["layer"])
    assert (state["progress"].best, state["ema"].value) == (None, {"shadow": None})
    assert "were dropped" in report.notes[0]


def test_a_guess_at_the_framework_is_reported(tmp_path):
    hp.save(tmp_path / "saved", {"history": [np.ones(1)]})
    hp.convert(tmp_path / "saved", tmp_path / "converted")
    _, report = load_with_report(tmp_path / "converted", {"history": []})
    assert report.notes[0].startswith("history.0: made as a tensor of numpy")


def test_the_first_release_did_not_say_whose_each_tensor_was(tmp_path):
    hp.save(tmp_path, {"best": np.ones(1)})
    edit_manifest(tmp_path, lambda body: body.update(platform="numpy+other"))
    _, report = load_with_report(tmp_path, {"best": None})
    assert report.notes[0].startswith("best: made as a tensor of numpy")


def test_a_renamed_key_is_not_taken_for_growth(tmp_path):
    hp.save(tmp_path, {"step": 1, "progress": {"epoch": 1}})
    with pytest.raises(MismatchError, match=r"(?s)epochs: missing.*epoch: stored, but unused"):
        hp.load(tmp_path, {"step": 0, "progress": {"epochs": 0}})


def long_list(start=0):
    return [np.full(2, start + number) for number in range(packing.MIN_ITEMS)]


def load_own(path, value):
    return hp.load(path, {"own": hp.PerRank(value)})["own"].value


@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "as the first release stored it"])
def test_a_long_lists_own_arrays_are_filled(tmp_path, monkeypatch, is_packed):
    saved = long_list(1)
    fresh = long_list()
    arrays = list(fresh)
    with monkeypatch.context() as patched:
        patched.setattr(packing, "MIN_ITEMS", packing.MIN_ITEMS if is_packed else 10**9)
        hp.save(tmp_path, {"own": hp.PerRank(saved)})
    load_own(tmp_path, fresh)
    assert described(arrays) == described(hp.read(tmp_path)["own"][0]) == described(saved)


def test_a_long_list_whose_arrays_share_memory_gets_new_ones(tmp_path):
    saved = long_list(1)
    hp.save(tmp_path, {"own": hp.PerRank(saved)})
    zero = np.zeros(2, int)
    for fresh in ([zero] * len(saved), [zero[:] for _ in saved], [np.broadcast_to(0, 2) for _ in saved]):
        assert described(load_own(tmp_path, fresh)) == described(saved)


def test_a_long_list_keeps_its_repeats_and_its_odd_items(tmp_path):
    mode = Enum("Packed", "A B")
    saved = [*long_list(), np.arange(6).reshape(2, 3).T, np.array(1.5), np.arange(2, dtype=">i4"), {mode.B: None}]
    saved.append(saved[0])
    hp.save(tmp_path, {"own": hp.PerRank(saved)})
    loaded = load_own(tmp_path, [])
    assert loaded[-1] is loaded[0]
    assert loaded[-2] == {mode.B: None}
    assert [array.tolist() for array in loaded[:-2]] == [array.tolist() for array in saved[:-2]]


def test_a_long_list_loads_into_objects_and_is_strict_about_their_keys(tmp_path):
    hp.save(tmp_path / "list", {"own": hp.PerRank([{"w": array} for array in long_list(1)])})
    holders = load_own(tmp_path / "list", [Holder({"w": array}) for array in long_list()])
    assert described([holder.value["w"] for holder in holders]) == described(long_list(1))

    hp.save(tmp_path / "dict", {"own": hp.PerRank(dict(enumerate(long_list())))})
    with pytest.raises(MismatchError, match="extra: missing"):
        load_own(tmp_path / "dict", {"extra": np.zeros(1)})


def test_long_lists_are_resized_by_a_function(tmp_path):
    run_world(2, lambda rank: hp.save(tmp_path, {"own": hp.PerRank(long_list(1000 * rank))}))
    own = hp.PerRank([], resize=lambda saved, rank, size: saved[0] + saved[1])
    hp.load(tmp_path, {"own": own})
    assert described(own.value) == described(long_list() + long_list(1000))


@pytest.mark.usefixtures("children_kind")
def test_a_place_that_holds_nothing_yet_takes_a_stored_tensor(tmp_path):
    vacant = Growing(Kept(np.empty(0)))
    hp.save(tmp_path, Children(first=np.ones(2, int), second=vacant))
    loaded = hp.load(tmp_path, Children(first=vacant, second=vacant))
    assert list(hp.read(tmp_path)) == ["first"]
    assert described(loaded.children["first"]) == described(np.ones(2, int))
    assert loaded.children["second"] is vacant.value.value


@pytest.mark.usefixtures("children_kind")
def test_only_a_load_asks_for_a_warning_and_only_of_what_it_has_not_loaded(tmp_path):
    asked = []
    array = np.ones(2)

    def warning():
        asked.append(True)
        return "is stale"

    state = {"own": hp.PerRank(Children(cache=Kept(len, warning))), "a": Children(b=Kept(array, warning)), "b": array}
    hp.save(tmp_path, state)
    assert not asked
    _, report = load_with_report(tmp_path, state)
    assert (report.kept, report.notes) == (("own.cache",), ("own.cache: is stale",))


@pytest.mark.parametrize("contents", [[np.ones(1)], {"w": np.ones(1)}, OrderedDict(w=np.ones(1))], ids=type)
def test_an_object_that_holds_nothing_yet_loads_without_a_warning(tmp_path, contents):
    hp.save(tmp_path, {"ema": Holder(contents)})
    for nothing in (None, type(contents)()):
        loaded, report = load_with_report(tmp_path, {"ema": Holder(nothing)})
        assert described(loaded["ema"].value) == described(contents)
        assert report.notes == ()


@pytest.mark.parametrize("number", [list, lambda layers: dict(enumerate(layers))], ids=["list", "dict"])
@pytest.mark.parametrize("gap", [None, {}], ids=str)
def test_a_layer_that_no_stage_has_is_not_made(tmp_path, number, gap):
    saved = number([{"w": np.ones(1)}, {"w": np.ones(2)}])
    hp.save(tmp_path, {"layers": saved})
    with pytest.raises(MismatchError, match=r"(?s)layers\.1\.w: stored, but unused.*Growing"):
        hp.load(tmp_path, {"layers": number([{"w": np.zeros(1)}, gap])})
    loaded = hp.load(tmp_path, {"layers": Growing(number([{"w": np.zeros(1)}, copy(gap)]))})
    assert described(loaded["layers"]) == described(saved)


def test_none_beside_a_parameter_stays_none(tmp_path):
    class Parameter(np.ndarray):
        requires_grad = True

    hp.save(tmp_path, {"layer": {"weight": np.ones(1), "bias": np.ones(1)}})
    with pytest.raises(MismatchError, match=r"layer\.bias"):
        hp.load(tmp_path, {"layer": {"weight": np.zeros(1).view(Parameter), "bias": None}})


def test_a_note_from_within_a_per_rank_names_every_leaf(tmp_path):
    pair = namedtuple("Pair", "first second")
    hp.save(tmp_path, {"own": hp.PerRank([pair(1, 2), pair(3, 4)])})
    _, report = load_with_report(tmp_path, {"own": hp.PerRank([])})
    assert report.notes[0].startswith("own.0, own.1: a ")


def test_what_a_per_rank_cannot_store_has_to_be_moved_out(tmp_path):
    with pytest.raises(hp.HyperparError, match="move that part out first"):
        hp.save(tmp_path, {"own": hp.PerRank({"hook": print, "count": 1})}, ignore=["own.hook"])
    hp.save(tmp_path, {"own": hp.PerRank({"count": 1}), "hook": print}, ignore=["hook"])
    assert hp.load(tmp_path, {"own": hp.PerRank({}), "hook": print}, ignore=["hook"])["own"].value == {"count": 1}


def test_a_dotted_key_stays_whole_beside_a_container_of_its_first_part(tmp_path):
    saved = {"means": {"loss.train": np.ones(1), "loss": {"count": 1}}}
    hp.save(tmp_path, saved)
    assert described(hp.load(tmp_path, {"means": {}})) == described(saved)


def test_what_only_one_rank_has_collected_needs_a_place_or_a_per_rank(tmp_path):
    def job(rank):
        best = None if rank else np.ones(1)
        hp.save(tmp_path, {"best": best, "own": hp.PerRank(best)})
        with pytest.raises(MismatchError, match="a PerRank can hold what only some ranks collect"):
            hp.load(tmp_path, {"best": None, "own": hp.PerRank(None)})
        loaded = hp.load(tmp_path, {"best": None if rank else np.zeros(1), "own": hp.PerRank(None)})
        return described([loaded["best"], loaded["own"].value]) == described([best, best])

    assert run_world(2, job) == [True, True]
