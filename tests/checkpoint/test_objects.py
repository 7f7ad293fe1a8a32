"""What an object's `state_dict` or a `PerRank` holds comes back as it was: in its order, and with its ties."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.rules import Cast, Rename, Stack
from tests.support.holder import Holder, key_order, mixture
from tests.support.world import run_world

ORDER = key_order(mixture(np.ones))
UNRELATED = Rename("other", "elsewhere")
MOVING = Rename("data", "loader")


def fresh(kind):
    return mixture(np.zeros) if kind == "same keys" else {}


@pytest.mark.parametrize("kind", ["same keys", "empty"])
@pytest.mark.parametrize("wrap", [Holder, hp.PerRank])
@pytest.mark.parametrize(
    ("route", "rules"),
    [("saved", None), ("saved", UNRELATED), ("saved", MOVING), ("converted", None), ("converted", UNRELATED)],
)
def test_keys_keep_their_order(tmp_path, kind, wrap, rules, route):
    state = {"other": np.ones(1), "data": wrap(mixture(np.ones))}
    if route == "saved":
        hp.save(tmp_path / "b", state, rules=rules)
    else:
        hp.save(tmp_path / "a", state | {"unwanted": 1})
        hp.convert(tmp_path / "a", tmp_path / "b", rules=rules, ignore=["unwanted"])
    loaded = hp.load(tmp_path / "b", {"other": np.zeros(1), "data": wrap(fresh(kind))}, rules=rules)
    assert key_order(loaded["data"].value) == ORDER


def test_the_saved_order_wins_over_the_targets(tmp_path):
    run_world(2, lambda rank: hp.save(tmp_path, Holder(mixture(np.ones))))
    backwards = dict(reversed(mixture(np.zeros).items()))
    assert key_order(hp.load(tmp_path, Holder(backwards)).value) == ORDER


def test_order_survives_the_renaming_of_one_key(tmp_path):
    rules = [Rename("web", "internet")]
    hp.save(tmp_path, Holder(mixture(np.ones)), rules=rules)
    assert key_order(hp.load(tmp_path, Holder(mixture(np.zeros)), rules=rules).value) == ORDER


def test_without_a_record_of_the_order_the_tensors_keep_theirs(tmp_path):
    rules = [Rename("code", "programs")]
    hp.save(tmp_path, Holder({"web": np.ones(1), "code": None, "books": np.ones(1)}), rules=rules)
    target = Holder({"books": np.zeros(1), "code": None, "web": np.zeros(1)})
    assert [key for key in hp.load(tmp_path, target, rules=rules).value if key != "code"] == ["web", "books"]


def test_order_survives_an_export_to_dcp_and_the_way_back(tmp_path):
    hp.save(tmp_path / "a", {"data": Holder(mixture(np.ones))})
    hp.convert(tmp_path / "a", tmp_path / "dcp", to="dcp")
    hp.convert(tmp_path / "dcp", tmp_path / "b")
    for name in ("dcp", "b"):
        assert key_order(hp.load(tmp_path / name, {"data": Holder({})})["data"].value) == ORDER


def test_order_survives_cosmos_files(tmp_path):
    with hp.Checkpointer(tmp_path, naming=CosmosNaming(hp.get_platform("numpy"))) as checkpoints:
        checkpoints.save(1, {"model": {"w": np.ones(1)}, "data": Holder(mixture(np.ones))})
        target = {"model": {"w": np.ones(1)}, "data": Holder({})}
        assert key_order(checkpoints.resume(target).state["data"].value) == ORDER


def test_read_lists_names_in_the_saved_order(tmp_path):
    weight = np.ones(2)
    simple = {"web": weight, "code": None, "books.0": weight, "wiki": np.ones(1)}
    hp.save(tmp_path / "a", {"step": 1, "data": Holder(simple), "own": hp.PerRank(mixture(np.ones)), "last": [2]})
    hp.convert(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        stored = hp.read(tmp_path / name)
        assert list(stored) == ["step", "data.web", "data.code", "data.books.0", "data.wiki", "own", "last"]
        assert key_order(stored["own"][0]) == ORDER
    hp.convert(tmp_path / "a", tmp_path / "c", select="data")
    assert list(hp.read(tmp_path / "c")) == list(simple)


def scalars(pattern, values):
    """Places that have the same letter in the pattern hold the same array."""
    arrays = {letter: np.array(float(values.get(letter, 0))) for letter in pattern}
    return {f"count{position}": arrays[letter] for position, letter in enumerate(pattern)}


@pytest.mark.parametrize("wrap", [Holder, hp.PerRank])
@pytest.mark.parametrize(("saved", "own"), [("aa", "aa"), ("ab", "aa"), ("aabb", "aaaa"), ("abab", "abab")])
@pytest.mark.parametrize("rules", [None, UNRELATED, MOVING, Cast("other", "float32")])
def test_scalars_are_tied_as_they_were_saved(tmp_path, wrap, saved, own, rules):
    values = {"a": 3, "b": 3}
    hp.save(tmp_path, {"other": np.ones(1), "data": wrap(scalars(saved, values))}, rules=rules)
    loaded = hp.load(tmp_path, {"other": np.zeros(1), "data": wrap(scalars(own, {}))}, rules=rules)["data"].value
    loaded["count0"] += 1
    loaded[f"count{len(saved) - 1}"] += 10
    increments = {letter: (letter == saved[0]) + 10 * (letter == saved[-1]) for letter in saved}
    assert list(loaded.values()) == [3 + increments[letter] for letter in saved]


def test_scalars_that_a_rule_stores_in_one_tensor_are_not_taken_for_tied(tmp_path):
    rules = [Stack("count{n}", "counts")]
    hp.save(tmp_path, Holder(scalars("ab", {"a": 1, "b": 2})), rules=rules)
    assert list(hp.load(tmp_path, Holder(scalars("aa", {})), rules=rules).value.values()) == [1, 2]
