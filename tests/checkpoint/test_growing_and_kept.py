"""`Growing` and `Kept`, wherever a kind of state may put them."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar.platform import Branch, Growing, Kept
from hyperpar.state import StateKind, walker

MAKERS = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray}


class Holder:
    def __init__(self, **children):
        self.children = children


def expand_holder(value):
    if not isinstance(value, Holder):
        return None
    return Branch(value.children, lambda children: Holder(**children))


@pytest.fixture(autouse=True, params=[False, True], ids=["fixed", "grows"])
def holder_kind(request, monkeypatch):
    kinds = (StateKind("holder", expand_holder, grows=request.param), *walker.installed_kinds())
    monkeypatch.setattr(walker, "installed_kinds", lambda: kinds)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("wrap", [lambda holder: holder, hp.PerRank], ids=["shared", "per_rank"])
def test_children_grow_or_are_kept(tmp_path, make, wrap):
    saved = Holder(
        weight=make([1.0]),
        scale=Growing(make([1.0, 2.0]), any_shape=True),
        scales=Growing({"a": make([3.0, 4.0])}, any_shape=True),
        seen=Growing([make([5.0]), make([6.0])]),
        best=Growing(make([7.0])),
        layers=[Kept(len), make([8.0]), Growing([make([9.0])])],
    )
    fresh = Holder(
        weight=make([0.0]),
        scale=Growing(make(0.0), any_shape=True),
        scales=Growing({"a": make([0.0])}, any_shape=True),
        seen=Growing([]),
        best=Growing(None),
        layers=[Kept(abs), make([0.0]), Growing([])],
    )
    hp.save(tmp_path / "c", {"holder": wrap(saved)})
    loaded = hp.load(tmp_path / "c", {"holder": wrap(fresh)})["holder"]

    children = getattr(loaded, "value", loaded).children
    function, layer, [grown] = children["layers"]
    tensors = [children["scale"], children["scales"]["a"], *children["seen"], children["best"], layer, grown]
    assert function is abs
    assert [tensor.tolist() for tensor in tensors] == [[1, 2], [3, 4], [5], [6], [7], [8], [9]]
    assert {type(tensor) for tensor in tensors} == {type(make([0.0]))}


def test_a_place_that_holds_nothing_yet_takes_a_stored_tensor(tmp_path):
    vacant = Growing(Kept(torch.empty(0)))
    hp.save(tmp_path / "c", Holder(first=np.ones(2), second=vacant))
    loaded = hp.load(tmp_path / "c", Holder(first=vacant, second=vacant))
    assert list(hp.read(tmp_path / "c")) == ["first"]
    assert torch.equal(loaded.children["first"], torch.ones(2, dtype=torch.float64))
    assert loaded.children["second"] is vacant.value.value


def test_only_a_load_asks_for_a_warning_and_only_of_what_it_has_not_loaded(tmp_path):
    asked, reports, tensor = [], [], np.ones(2)

    def warning():
        asked.append(True)
        return "is stale"

    state = {"own": hp.PerRank(Holder(cache=Kept(len, warning))), "a": Holder(b=Kept(tensor, warning)), "b": tensor}
    hp.save(tmp_path / "c", state)
    assert not asked
    hp.load(tmp_path / "c", state, on_report=reports.append)
    assert (reports[0].kept, reports[0].notes) == (("own.cache",), ("own.cache: is stale",))


def test_a_shape_is_strict_unless_any_is_allowed(tmp_path):
    hp.save(tmp_path / "c", Holder(scale=Growing(np.ones(3))))
    with pytest.raises(MismatchError, match="scale"):
        hp.load(tmp_path / "c", Holder(scale=Growing(np.ones(1))))


def test_any_shape_needs_no_record_of_where_the_tensor_came_from(tmp_path):
    hp.save(tmp_path / "c", {"scale": np.arange(3.0)})
    loaded = hp.load(tmp_path / "c", Holder(scale=Growing(torch.ones(1, dtype=torch.float64), any_shape=True)))
    assert torch.equal(loaded.children["scale"], torch.arange(3.0, dtype=torch.float64))
