"""Any Optax state that Orbax or Flax saved loads under any rule just as it does from hyperpar's own format."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast, Fuse, Pad, Rename, Split, Stack, Transpose, Unstack

SCHEDULE = optax.linear_schedule(0.1, 0.01, 100)


def by_path(label):
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: label("bias" in jax.tree_util.keystr(path)), params)

    return labels


TRANSFORMS = {
    "two counts": optax.chain(optax.clip(1.0), optax.adamw(SCHEDULE)),
    "MultiSteps": optax.MultiSteps(optax.adam(SCHEDULE), 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(SCHEDULE, 0.9), 3),
    "rmsprop": optax.rmsprop(SCHEDULE, centered=True, momentum=0.5),
    "partition": optax.partition({"a": optax.adam(0.1), "b": optax.lion(SCHEDULE)}, by_path(lambda bias: "ab"[bias])),
    "masked": optax.masked(optax.adam(SCHEDULE), by_path(lambda bias: not bias)),
    "adafactor": optax.adafactor(SCHEDULE, min_dim_size_to_factor=2),
    "adafactor with momentum": optax.adafactor(SCHEDULE, momentum=0.9),
    "novograd": optax.novograd(SCHEDULE),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
}
STORED = {"q": (4, 6), "k": (4, 6), "stack": (2, 4, 6), "bias": (6,)}
RULES = {
    "Rename": ({"query": (4, 6), "k": (4, 6), "stack": (2, 4, 6), "bias": (6,)}, [Rename("params.query", "params.q")]),
    "Rename anywhere": ({"query": (4, 6), "k": (4, 6), "stack": (2, 4, 6), "bias": (6,)}, [Rename("query", "q")]),
    "Transpose": (STORED | {"q": (6, 4)}, [Transpose("params.q")]),
    "Cast": (STORED, [Cast("params")]),
    "Pad": (STORED | {"q": (5, 6)}, [Pad("params.q", size=4)]),
    "Split": ({"qk": (8, 6), "stack": (2, 4, 6), "bias": (6,)}, [Split("params.qk", ["params.q", "params.k"])]),
    "Fuse": (
        {"q1": (2, 6), "q2": (2, 6), "k": (4, 6), "stack": (2, 4, 6), "bias": (6,)},
        [Fuse(["params.q1", "params.q2"], "params.q")],
    ),
    "Stack": (
        {"q": (4, 6), "k": (4, 6), "l0": (4, 6), "l1": (4, 6), "bias": (6,)},
        [Stack("params.l{i}", "params.stack")],
    ),
    "Unstack": (
        {"both": (2, 4, 6), "stack": (2, 4, 6), "bias": (6,)},
        [Unstack("params.both", "params.b{i}"), Rename("params.b0", "params.q"), Rename("params.b1", "params.k")],
    ),
}


def linen(transform, arrays):
    return TrainState.create(apply_fn=None, params=arrays, tx=transform).replace(step=jnp.zeros((), jnp.int32))


def partitioned(transform, arrays):
    return linen(transform, {name: nn.Partitioned(array, (None,) * array.ndim) for name, array in arrays.items()})


class Network(nnx.Module):
    def __init__(self, arrays):
        for name, array in arrays.items():
            setattr(self, name, nnx.Param(array))


def modules(transform, arrays):
    model = Network(arrays)
    return {"params": model, "optimizer": nnx.Optimizer(model, transform, wrt=nnx.Param)}


def built(style, transform, shapes, dtype=np.float32):
    return style(transform, {name: jnp.asarray(np.zeros(shape, dtype)) for name, shape in shapes.items()})


def as_saved(state):
    return {name: nnx.state(part) for name, part in state.items()} if isinstance(state, dict) else state


def distinct(state):
    """No two elements are equal, so that each count can be told from the others."""
    starts = itertools.count(1, 64)

    def fill(leaf):
        return jnp.asarray((next(starts) + np.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill, state)


def outcome(path, target, rules):
    try:
        loaded = hp.load(path, target, rules=rules)
    except hp.HyperparError as error:
        return error
    return [(leaf.dtype, np.asarray(leaf).tolist()) for leaf in jax.tree.leaves(as_saved(loaded))]


@pytest.mark.parametrize(
    ("style", "name"),
    [
        *((linen, name) for name in TRANSFORMS),
        *itertools.product([partitioned, modules], ["MultiSteps", "inject_hyperparams", "masked", "novograd"]),
    ],
)
def test_a_load_is_as_exact_as_from_our_own_format(tmp_path, style, name):
    saved = distinct(built(style, TRANSFORMS[name], STORED))
    hp.save(tmp_path / "own", saved)
    ocp.PyTreeCheckpointer().save(tmp_path / "orbax", as_saved(saved))
    sources = ["orbax"]
    if style is not modules:
        (tmp_path / "flax").write_bytes(serialization.to_bytes(saved))
        sources.append("flax")

    loaded_under = []
    for case, (shapes, rules) in RULES.items():
        dtype = jnp.bfloat16 if case == "Cast" else np.float32

        def target(shapes=shapes, dtype=dtype):
            state = built(style, TRANSFORMS[name], shapes)
            if style is modules:
                return state | {"params": built(style, optax.identity(), shapes, dtype)["params"]}
            return state.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf).astype(dtype), state.params))

        expected = outcome(tmp_path / "own", target(), rules)
        if isinstance(expected, Exception):  # a rule must name such slots itself, or cannot rearrange them
            continue
        loaded_under.append(case)
        for source in sources:
            assert outcome(tmp_path / source, target(), rules) == expected, (case, source)
    has_slots_shaped_like_parameters = not name.startswith(("adafactor", "novograd", "schedule_free"))
    assert set(loaded_under) >= (set(RULES) if has_slots_shaped_like_parameters else {"Rename anywhere"})


@pytest.mark.parametrize("name", ["two counts", "MultiSteps"])
def test_a_train_state_loads_exactly_under_our_keys(tmp_path, name):
    saved = distinct(built(linen, TRANSFORMS[name], STORED))
    ocp.PyTreeCheckpointer().save(tmp_path / "o", saved)
    fresh = built(linen, TRANSFORMS[name], STORED)
    loaded = hp.load(tmp_path / "o", {"model": fresh.params, "optimizer": fresh.opt_state})
    expected = {"model": saved.params, "optimizer": saved.opt_state}
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, expected))
