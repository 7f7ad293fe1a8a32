"""Tests of state that grew, for every framework. A module imports them, and gives a fixture `make` for its tensors."""

from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.errors import MismatchError
from hyperpar.formats.packing import MIN_ITEMS
from hyperpar.state import Branch, Growing, Kept, kinds, register_kind
from tests.support.holder import Holder
from tests.support.places import load_with_report


@dataclass
class Fields:
    value: Any
    weight: Any


HOLDERS = {
    "top": (lambda value, weight: {"value": value, "weight": weight}, lambda holder: holder["value"]),
    "dataclass": (Fields, lambda holder: holder.value),
    "namespace": (lambda value, weight: Namespace(value=value, weight=weight), lambda holder: holder.value),
    "object": (lambda value, weight: Holder({"value": value, "w": weight}), lambda holder: holder.value["value"]),
    "object's dataclass": (lambda value, weight: Holder([Fields(value, weight)]), lambda holder: holder.value[0].value),
    "per_rank": (lambda value, weight: hp.PerRank(Fields(value, weight)), lambda holder: holder.value.value),
}

# What was saved, and what the target holds. Each takes the function that makes a tensor of some numbers.
CHANGES = {
    "into an empty list": (lambda t: [t(1), t(2, 3)], lambda t: []),
    "into None": (lambda t: t(1, 2), lambda t: None),
    "into an empty tensor": (lambda t: t(1, 2), lambda t: t()),
    "a list into None": (lambda t: [t(1), {"a.b": t(2), 3: (t(4), "text")}], lambda t: None),
    "into an empty dict": (lambda t: {"a": t(1), "n": 2}, lambda t: {}),
    "a dict of values that gained keys": (lambda t: {"n": 1, "m": 2, "a": t(3)}, lambda t: {"n": 0}),
    "a defaultdict": (lambda t: defaultdict(list, a=[t(1)], b=[t(2)]), lambda t: defaultdict(list, c=[t(0)])),
    "into a shorter list": (lambda t: [t(1, 2), t(3), t(4)], lambda t: [t(0)]),
    "into a longer list": (lambda t: [t(1, 2)], lambda t: [t(0), t(0), t(0)]),
    "an empty list": (lambda t: [], lambda t: [t(0)]),
    "into an empty deque": (lambda t: deque([t(1), t(2)], 2), lambda t: deque(maxlen=2)),
    "into a fuller deque": (lambda t: deque([t(1, 2)], 3), lambda t: deque([t(0), t(0)], 3)),
    "a deque into None": (lambda t: deque([t(1)], 3), lambda t: None),
    "one tensor twice": (lambda t: [t(1)] * 2, lambda t: []),
}


def described(value):
    """Everything about a value that a load must restore."""
    if isinstance(value, dict):
        return type(value), [(key, described(child)) for key, child in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), list(map(described, value))
    return (type(value), str(value.dtype), value.tolist()) if hasattr(value, "shape") else value


@pytest.fixture
def tensor(make):
    return lambda *numbers: make(np.array(numbers, np.float32))


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_grew_loads_in_every_holder(tmp_path, tensor, change):
    saved, fresh = CHANGES[change]
    hp.save(tmp_path, {name: hold(saved(tensor), tensor(5)) for name, (hold, _) in HOLDERS.items()})
    loaded = hp.load(tmp_path, {name: hold(fresh(tensor), tensor(0)) for name, (hold, _) in HOLDERS.items()})
    for name, (_, take) in HOLDERS.items():
        assert described(take(loaded[name])) == described(saved(tensor)), name


def test_the_programs_own_list_grows_under_a_rule(tmp_path, tensor):
    rules = [Rename("history", "past")]
    hp.save(tmp_path, {"history": [tensor(1), tensor(2)]}, rules=rules)
    history = []
    _, report = load_with_report(tmp_path, {"history": history}, rules=rules)
    assert described(history) == described([tensor(1), tensor(2)])
    assert report.notes == ()


def test_each_grown_tensor_is_of_the_framework_that_saved_it(tmp_path, tensor):
    state = {"ours": [tensor(1), np.ones(1)], "best": np.ones(2)}
    hp.save(tmp_path, state)
    loaded, report = load_with_report(tmp_path, {"ours": [], "best": None})
    assert described(loaded) == described(state)
    assert report.notes == ()


@pytest.mark.parametrize("wrap", [list, Holder])
def test_a_list_that_held_other_tensors_says_that_its_length_changed(tmp_path, tensor, wrap):
    hp.save(tmp_path, {"seen": wrap([tensor(1, 2), tensor(3)])})
    _, report = load_with_report(tmp_path, {"seen": wrap([tensor(0)])})
    assert report.notes[0].startswith("seen: it held tensors already")


@pytest.mark.parametrize("layers", [1, 3])
def test_the_parameters_in_plain_containers_stay_strict(tmp_path, tensor, layers):
    def models(count):
        return {"named": {f"w{n}": tensor(n) for n in range(count)}, "listed": [{"w": tensor(n)} for n in range(count)]}

    hp.save(tmp_path, models(2))
    for name, other in (("named", "listed"), ("listed", "named")):
        with pytest.raises(MismatchError, match=rf"{name}\..*(unused|missing)"):
            hp.load(tmp_path, models(layers), ignore=[other])


def test_a_dict_of_tensors_gains_keys_if_it_is_marked(tmp_path, tensor):
    state = {"means": {"cat": tensor(1), "dog": tensor(2)}}
    hp.save(tmp_path, state)
    with pytest.raises(MismatchError, match=r"wrapped in hyperpar\.state\.Growing"):
        hp.load(tmp_path, {"means": {"cat": tensor(0)}})
    assert described(hp.load(tmp_path, {"means": Growing({"cat": tensor(0)})})) == described(state)


class Children:
    def __init__(self, **children):
        self.children = children


@pytest.fixture(params=[False, True], ids=["fixed", "grows"])
def children_kind(request, monkeypatch):
    monkeypatch.setattr(kinds, "_registered", {})
    register_kind(Children, lambda own: Branch(own.children, lambda new: Children(**new)), grows=request.param)


@pytest.mark.usefixtures("children_kind")
@pytest.mark.parametrize("wrap", [lambda holder: holder, hp.PerRank], ids=["shared", "per_rank"])
def test_children_grow_or_are_kept(tmp_path, tensor, wrap):
    saved = Children(
        scale=Growing(tensor(1, 2), any_shape=True),
        scales=Growing({"a": tensor(3, 4)}, any_shape=True),
        seen=Growing([tensor(5), tensor(6)]),
        best=Growing(tensor(7)),
        layers=[Kept(len), tensor(8), Growing([tensor(9)])],
    )
    fresh = Children(
        scale=Growing(tensor(0), any_shape=True),
        scales=Growing({"a": tensor(0)}, any_shape=True),
        seen=Growing([]),
        best=Growing(None),
        layers=[Kept(abs), tensor(0), Growing([])],
    )
    hp.save(tmp_path, {"holder": wrap(saved)})
    loaded = hp.load(tmp_path, {"holder": wrap(fresh)})["holder"]

    expected = {"scale": tensor(1, 2), "scales": {"a": tensor(3, 4)}, "seen": [tensor(5), tensor(6)]}
    expected |= {"best": tensor(7), "layers": [abs, tensor(8), [tensor(9)]]}
    assert described(getattr(loaded, "value", loaded).children) == described(expected)


def test_a_shape_is_strict_unless_any_is_allowed(tmp_path, tensor):
    hp.save(tmp_path, {"scale": np.arange(3, dtype=np.float32)})
    with pytest.raises(MismatchError, match="scale: the state expects"):
        hp.load(tmp_path, {"scale": Growing(tensor(0))})
    loaded = hp.load(tmp_path, {"scale": Growing(tensor(0), any_shape=True)})
    assert described(loaded["scale"]) == described(tensor(0, 1, 2))


LONG = {
    "list": lambda t, start, count: [t(*range(start + n, start + n + n % 3)) for n in range(count)],
    "deque of steps": lambda t, start, count: deque(((t(start + n), {"n": n}) for n in range(count)), 999),
    "dict": lambda t, start, count: {n: t(start + n) for n in range(count)},
}


@pytest.mark.parametrize("kind", LONG)
def test_a_long_container_of_a_rank_loads_into_one_of_any_length(tmp_path, tensor, kind):
    saved = LONG[kind](tensor, 1, MIN_ITEMS + 1)
    hp.save(tmp_path, {"own": hp.PerRank({"buffer": saved, "weight": tensor(1)})})
    lengths = [0, 2, len(saved)] if kind == "dict" else [0, 2, len(saved), len(saved) + 2]
    for fresh in [None, *(LONG[kind](tensor, 0, length) for length in lengths)]:
        own = hp.PerRank({"buffer": fresh, "weight": tensor(0)})
        hp.load(tmp_path, {"own": own})
        assert described(own.value) == described({"buffer": saved, "weight": tensor(1)})
        assert fresh is None or own.value["buffer"] is fresh
