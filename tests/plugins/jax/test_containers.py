from collections import OrderedDict, defaultdict, namedtuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hyperpar as hp


class Net(nnx.Module):
    def __init__(self, seed, tied=True):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in range(2)])
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.activation = nnx.relu
        if tied:
            self.layers[1].kernel = self.layers[0].kernel

    def __call__(self, x):
        return self.layers[1](self.dropout(self.activation(self.norm(self.layers[0](x)))))


def bits(tree):
    def of(leaf):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", np.int32), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return [of(leaf) for leaf in jax.tree.leaves(tree)]


def names(model):
    return [name for name, _ in hp.get_platform(model).named_parameters(model)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("abstract", [False, True])
def test_nnx_training_continues_exactly(path, abstract):
    def build(seed):
        model = Net(seed, tied=False)
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(jnp.eye(4)) ** 2).sum())(model))

    trained, target = build(0), nnx.eval_shape(lambda: build(1)) if abstract else build(1)
    step(**trained)
    hp.save(path, trained)
    model, kernel = target["model"], target["model"].layers[0].kernel
    loaded = hp.load(path, target)
    assert loaded["model"] is model
    assert model.layers[0].kernel is kernel
    assert bits(loaded) == bits(trained)
    step(**trained)
    step(**loaded)
    assert bits(loaded) == bits(trained)


def test_nnx_names_and_ties(path, tmp_path):
    model = Net(0)
    assert sorted(names(model)) == sorted(names(nnx.state(model))) == ["layers.0.kernel", "norm.bias", "norm.scale"]
    hp.save(path, model)
    rest = ["layers.1.kernel", "norm.mean", "norm.var", "dropout.rngs.count"]
    assert set(hp.read(path)) == {*names(model), *rest, "dropout.rngs.key.key_data", "dropout.rngs.key.key_impl"}
    loaded = hp.load(path, Net(1))
    assert loaded.layers[0].kernel is loaded.layers[1].kernel
    assert bits(loaded) == bits(model)
    hp.save(tmp_path / "untied", Net(2, tied=False))
    with pytest.raises(hp.HyperparError, match="tied"):
        hp.load(tmp_path / "untied", loaded)


def test_a_module_and_its_state_share_names(path):
    source, target = Net(0, tied=False), Net(1, tied=False)
    hp.save(path, source)
    state = nnx.state(target)
    assert hp.load(path, state) is state
    nnx.update(target, state)
    assert bits(target) == bits(source)


def test_an_abstract_sharded_module(path):
    def build():
        return nnx.Linear(
            8, 2, kernel_init=nnx.with_partitioning(nnx.initializers.normal(), ("dp", None)), rngs=nnx.Rngs(0)
        )

    mesh = Mesh(np.array(jax.devices()), ("dp",))
    with jax.set_mesh(mesh):
        model = build()
        hp.save(path, model)
        loaded = hp.load(path, nnx.eval_shape(build))
    assert loaded.kernel.get_value().sharding.is_equivalent_to(NamedSharding(mesh, P("dp")), 2)
    assert bits(loaded) == bits(model)


@pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")
def test_refs_hooks_and_modules_that_are_no_pytrees(path):
    class Loose(nnx.Module, pytree=False):
        def __init__(self, value):
            self.width = 3
            self.items = [nnx.Param(jnp.full(2, value), on_get_value=lambda _, raw: raw * 10)]
            self.cell = nnx.Param(jnp.full(2, value), ref=True)
            self.table = jnp.full(2, value)

    hp.save(path, Loose(1.0))
    assert {name: value.tolist() for name, value in hp.read(path).items()} == {
        name: [1, 1] for name in ("items.0", "cell", "table")
    }
    target = Loose(2.0)
    ref = target.cell.get_raw_value()
    hp.load(path, target)
    assert [target.items[0].get_raw_value().tolist(), ref[...].tolist(), target.table.tolist()] == [[1, 1]] * 3
    assert names(target) == ["items.0", "cell", "table"]


def test_linen_train_state(path):
    layer, optimizer = (
        nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "tp"))),
        optax.adam(1.0),
    )

    def build():
        params = FrozenDict(layer.init(jax.random.key(0), jnp.ones(3))["params"])
        state = TrainState.create(apply_fn=layer.apply, params=params, tx=optimizer)
        return state.apply_gradients(grads=params).replace(step=jnp.array(1))

    state = jax.jit(build)()
    hp.save(path, state)
    assert set(hp.read(path)) >= {"step", "params.kernel", "opt_state.exp_avg.kernel", "opt_state.step.kernel"}
    assert {name for name in names(state) if not name.startswith("opt_state.")} == {
        name for name in hp.read(path) if not name.startswith("opt_state.")
    }
    loaded = hp.load(path, jax.eval_shape(build))
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert bits(loaded) == bits(state)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_typed_keys(path, generator):
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("dp", "tp"))
    one = jax.random.key(3, impl=generator)
    many = jax.device_put(jax.random.split(one, 8), NamedSharding(mesh, P("dp")))
    hp.save(path, {"one": one, "many": many})
    assert hp.read(path)["one.key_impl"] == generator
    other = NamedSharding(mesh, P("tp"))
    target = {"one": jax.random.key(0, impl=generator), "many": jax.ShapeDtypeStruct((8,), many.dtype, sharding=other)}
    loaded = hp.load(path, target)
    assert (loaded["one"].dtype, loaded["one"].committed) == (one.dtype, False)
    assert loaded["many"].sharding.is_equivalent_to(other, 1)
    assert bits(loaded) == bits({"one": one, "many": many})


def test_an_unknown_generator_is_refused(path):
    hp.save(path, {"key": {"key_data": np.zeros(2, np.uint32), "key_impl": "dice"}})
    with pytest.raises(hp.HyperparError, match="dice"):
        hp.load(path, {"key": jax.random.key(0)})


def test_a_node_registered_without_keys_is_numbered(path):
    @jax.tree_util.register_pytree_node_class
    class Pair:
        def __init__(self, label, *items):
            self.label, self.items = label, items

        def tree_flatten(self):
            return self.items, self.label

        @classmethod
        def tree_unflatten(cls, label, items):
            return cls(label, *items)

    hp.save(path, {"pair": Pair("saved", jnp.ones(1), None)})
    assert set(hp.read(path)) == {"pair.0", "pair.1"}
    loaded = hp.load(path, {"pair": Pair("target", jnp.zeros(1), None)})["pair"]
    assert (loaded.label, loaded.items[0].item(), loaded.items[1]) == ("target", 1, None)


def test_ordinary_containers_are_left_to_the_core():
    platform = hp.get_platform("jax")
    for value in (None, OrderedDict(a=1), defaultdict(int), namedtuple("Point", "x")(1), object(), jnp.ones(1)):
        assert platform.expand(value) is None
    with pytest.raises(hp.HyperparError, match="expected a pytree"):
        platform.named_parameters(object())
