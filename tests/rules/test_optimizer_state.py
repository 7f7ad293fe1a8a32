"""Optimizer state follows its parameter; views reach the program's tensors as a backend expects."""

from dataclasses import replace

import numpy as np
import pytest

import hyperpar as hp
from hyperpar import rules as r
from hyperpar.layout import Box
from hyperpar.platform.numpy_platform import ArrayView
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.capture import capture
from hyperpar.state.leaves import Leaves
from hyperpar.state.links import ParameterLink


def stored(parameters, slots, *rules):
    links = {}
    for slot, leaves in slots.items():
        for name in leaves:
            links[f"optim.{slot}.{name}"] = ParameterLink(f"optim.{slot}.", "model.", name, parameters[name].shape)
    linked = replace(capture({"model": parameters, "optim": slots}).leaves, links=links)
    state, _ = stored_leaves(linked, r.as_rules(rules))
    return state.values | {
        name: view.read(Box.whole(view.shape)).view(view.dtype) if len(view.boxes) == 1 else view
        for name, view in state.tensors.items()
    }


def test_moments_get_the_whole_rule_except_a_cast():
    weight = np.arange(8, dtype="float32").reshape(4, 2)
    slots = {"mu": {"ab": weight + 0.1}, "step": {"ab": 7}, "product": {"ab": np.array(0.5)}}
    rules = r.Split("model.ab", ["model.a", "model.b"]), r.Transpose("model.b"), r.Cast("*", "float16")
    found = stored({"ab": weight}, slots, *rules)
    np.testing.assert_array_equal(found["optim.mu.b"], (weight + 0.1)[2:].T, strict=True)
    np.testing.assert_array_equal(found["model.b"], weight[2:].T.astype("float16"), strict=True)
    assert [found[f"optim.{slot}.{part}"] for slot in ("step", "product") for part in "ab"] == [7, 7, 0.5, 0.5]
    assert stored({"ab": weight}, slots, r.Cast("optim.mu", "float16"))["optim.mu.ab"].dtype == "float16"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([r.Rename("model", "net")], {"net.a.w", "optim.step.a.w"}),
        ([r.Rename("model", ""), r.Rename("^a", "b")], {"b.w", "optim.step.b.w"}),
        ([r.Rename("optim", "adam"), r.Rename("model.a", "model.b")], {"model.b.w", "adam.step.b.w"}),
        ([r.Unstack("a", "a_{i}")], {"model.a_0.w", "model.a_1.w", "optim.step.a_0.w", "optim.step.a_1.w"}),
    ],
)
def test_names_follow_the_parameter(rules, expected):
    assert set(stored({"a.w": np.ones(2)}, {"step": {"a.w": 1}}, *rules)) == expected


@pytest.mark.parametrize("wrap", [int, np.array])
def test_the_steps_of_fused_parts_must_agree(wrap):
    parameters, rule = {"a": np.ones(2), "b": np.ones(2)}, r.Fuse(["a", "b"], "ab")
    assert stored(parameters, {"step": {"a": wrap(3), "b": wrap(3)}}, rule)["optim.step.ab"] == 3
    with pytest.raises(hp.HyperparError, match=r"optim\.step\.a .*optim\.step\.b"):
        stored(parameters, {"step": {"a": wrap(3), "b": wrap(4)}}, rule)


def test_the_values_of_stored_parts_must_agree(tmp_path):
    hp.save(tmp_path, {"step": {"a": 3, "b": 4}})
    with pytest.raises(hp.HyperparError, match=r"step\.a is 3 and step\.b is 4"):
        hp.load(tmp_path, {"step": {"ab": 0}}, rules=[r.Split("ab", ["a", "b"])])


def test_a_factored_moment_is_renamed_but_never_rearranged():
    parameters, slots = {"w": np.ones((2, 2))}, {"row": {"w": np.ones((2, 1))}}
    assert "optim.row.v" in stored(parameters, slots, r.Rename("w", "v"))
    with pytest.raises(hp.HyperparError, match="not its parameter's"):
        stored(parameters, slots, r.Transpose("w"))


def test_a_device_tensor_is_prepared_once_and_read_only_where_asked():
    calls = []

    class DeviceView(ArrayView):
        on_host = False

        def prepare_read(self):
            calls.append("prepare")

        def read(self, box):
            calls.append(str(box))
            return super().read(box)

    leaves = Leaves(tensors={"ab": DeviceView(np.arange(12).reshape(4, 3))})
    views = stored_leaves(leaves, r.as_rules([r.Split("ab", ["a", "b"]), r.Transpose("b")]))[0].tensors
    for view in views.values():
        assert not view.on_host
        view.prepare_read()
    assert views["b"].read(Box((1, 1), (2, 1))).tolist() == [[10], [11]]
    assert calls == ["prepare", "[3:4, 1:3]"]
