"""An optimizer that Orbax saved comes back as exactly with a rule as without, and what cannot is reported."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Transpose

SCHEDULE = optax.linear_schedule(0.1, 0.01, 100)
SCHEDULE_COUNT = 45
UPDATES = 5
TRANSFORMS = {
    "adam": optax.adam(SCHEDULE),
    "MultiSteps": optax.MultiSteps(optax.adam(SCHEDULE), 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(SCHEDULE),
    "apply_if_finite": optax.apply_if_finite(optax.adam(SCHEDULE), 3),
    "rmsprop": optax.rmsprop(SCHEDULE, centered=True, momentum=0.5),
}
RULES = {
    "no rule": ("old", []),
    "an unrelated rule": ("old", [Rename("epoch", "round")]),
    "a renamed layer": ("new", [Rename("new", "old")]),
    "a layer renamed by its whole name": ("new", [Rename("model.new", "model.old")]),
}


def gradients(params, update):
    return jax.tree.map(lambda param: jnp.cos(param + update), params)


def with_later_schedule(optimizer_state):
    """As after the moments were reset in the middle of a run."""

    def is_schedule(node):
        return isinstance(node, optax.ScaleByScheduleState)

    def advance(node):
        return jax.tree.map(lambda count: jnp.full_like(count, SCHEDULE_COUNT), node) if is_schedule(node) else node

    return jax.tree.map(advance, optimizer_state, is_leaf=is_schedule)


class Pytrees:
    """A run in the style of Linen."""

    def __init__(self, transform, layer, seed):
        params = {layer: {"kernel": jax.random.normal(jax.random.key(seed), (2, 3)), "bias": jnp.full(3, 1.0 + seed)}}
        self.transform = transform
        self.state = {"model": params, "optimizer": transform.init(params)}

    def update(self, number):
        params = self.state["model"]
        updates, optimizer = self.transform.update(gradients(params, number), self.state["optimizer"], params)
        self.state = {"model": optax.apply_updates(params, updates), "optimizer": optimizer}

    def advance_schedule(self):
        self.state["optimizer"] = with_later_schedule(self.state["optimizer"])

    def tree(self):
        return self.state


class Network(nnx.Module):
    def __init__(self, layer, seed):
        setattr(self, layer, nnx.Linear(2, 3, rngs=nnx.Rngs(seed)))


class Modules:
    """A run in the style of NNX."""

    def __init__(self, transform, layer, seed):
        model = Network(layer, seed)
        self.state = {"model": model, "optimizer": nnx.Optimizer(model, transform, wrt=nnx.Param)}

    def update(self, number):
        model = self.state["model"]
        self.state["optimizer"].update(model, gradients(nnx.state(model, nnx.Param), number))

    def advance_schedule(self):
        optimizer = self.state["optimizer"]
        optimizer.opt_state = with_later_schedule(optimizer.opt_state)

    def tree(self):
        return {name: nnx.state(part) for name, part in self.state.items()}


def trained_and_saved(path, style, transform, epoch_name="epoch"):
    run = style(transform, "old", seed=1)
    for number in range(UPDATES):
        run.update(number)
    run.advance_schedule()
    ocp.PyTreeCheckpointer().save(path, {**run.tree(), epoch_name: 2})
    return run


def load_into(run, path, rules):
    reports = []
    run.state = hp.load(path, {**run.state, "epoch": 0}, rules=rules, on_report=reports.append)
    assert run.state.pop("epoch") == 2
    return reports[0]


def bits(run):
    return [(leaf.dtype, np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(run.tree())]


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("adam", case) for case in RULES), *((name, "a renamed layer") for name in TRANSFORMS if name != "adam")],
)
@pytest.mark.parametrize("style", [Pytrees, Modules])
def test_every_slot_and_count_comes_back(tmp_path, style, name, case):
    layer, rules = RULES[case]
    saved = trained_and_saved(tmp_path / "o", style, TRANSFORMS[name], "round" if "unrelated" in case else "epoch")
    loaded = style(TRANSFORMS[name], layer, seed=0)
    report = load_into(loaded, tmp_path / "o", rules)
    assert bits(loaded) == bits(saved)
    assert not report.notes
    for run in (saved, loaded):
        run.update(UPDATES)
    assert bits(loaded) == bits(saved)


@pytest.mark.parametrize("style", [Pytrees, Modules])
def test_a_count_that_cannot_carry_over_is_reported(tmp_path, style):
    trained_and_saved(tmp_path / "o", style, optax.adam(SCHEDULE))
    loaded = style(optax.chain(optax.clip(1.0), optax.adam(SCHEDULE)), "old", seed=0)
    report = load_into(loaded, tmp_path / "o", [])
    counts = [int(leaf) for leaf in jax.tree.leaves(loaded.tree()["optimizer"]) if leaf.ndim == 0]
    assert set(counts) == {UPDATES}
    (note,) = [note for note in report.notes if "not carried over" in note]
    assert f"1.count is {SCHEDULE_COUNT} in the checkpoint" in note
    assert f"the moments' count of {UPDATES}" in note


def test_a_rule_that_rearranges_a_parameter_rearranges_its_slots(tmp_path):
    transform = TRANSFORMS["MultiSteps"]
    saved = trained_and_saved(tmp_path / "o", Pytrees, transform)
    loaded = Pytrees(transform, "old", seed=0)
    loaded.state = jax.tree.map(jnp.transpose, loaded.state)
    load_into(loaded, tmp_path / "o", [Transpose("model.old.kernel")])
    loaded.state = jax.tree.map(jnp.transpose, loaded.state)
    assert bits(loaded) == bits(saved)


@pytest.mark.parametrize("saver", ["hyperpar", "orbax"])
def test_a_key_called_moments_is_not_taken_for_an_optimizers(tmp_path, saver):
    params = {"w": jnp.ones(2)}
    saved = {"model": params, "moments": {"low": jnp.full(2, 7.0)}}
    if saver == "orbax":
        ocp.PyTreeCheckpointer().save(tmp_path / "o", saved)
    else:
        hp.save(tmp_path / "o", saved)
    target = {"model": params, "moments": {"low": jnp.zeros(2)}, "optimizer": optax.adam(0.1).init(params)}
    loaded = hp.load(tmp_path / "o", target, strict=False)
    assert loaded["moments"]["low"].tolist() == [7, 7]
