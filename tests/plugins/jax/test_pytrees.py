"""Every way of registering a pytree, with the functions and static data that such nodes hold."""

import dataclasses
import functools
import re
from collections import namedtuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import tree_util

import hyperpar as hp


class Unkeyed:
    def __init__(self, weight, function, epoch):
        self.weight, self.function, self.epoch = weight, function, epoch


class Keyed(Unkeyed):
    pass


tree_util.register_pytree_node(
    Unkeyed, lambda node: ((node.weight, node.function), node.epoch), lambda epoch, children: Unkeyed(*children, epoch)
)
tree_util.register_pytree_with_keys(
    Keyed,
    lambda node: ([(tree_util.GetAttrKey(key), getattr(node, key)) for key in ("weight", "function")], (node.epoch,)),
    lambda static, children: Keyed(*children, *static),
)


@tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    weight: object
    function: object
    epoch: int = dataclasses.field(metadata={"static": True})


@flax.struct.dataclass
class Struct:
    weight: object
    function: object
    epoch: int = flax.struct.field(pytree_node=False)


@tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    epoch: int


NODES = [Unkeyed, Keyed, Registered, Struct]


def load(path, target, **options):
    reports = []
    return hp.load(path, target, on_report=reports.append, **options), reports[0]


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("node", NODES)
def test_arrays_load_and_functions_stay(tmp_path, node):
    Pair = namedtuple("Pair", ["first", "second"])
    functions = {"plain": jnp.sin, "nested": [Pair(jax.nn.relu, jax.jit(jnp.cos)), functools.partial(jnp.add, 1)]}
    hp.save(tmp_path, {"node": node(jnp.ones(2), functions | {"plain": jnp.tan}, 0)})
    loaded, report = load(tmp_path, {"node": node(jnp.zeros(2), functions, 0)})
    assert type(loaded["node"]) is node
    assert loaded["node"].weight.tolist() == [1, 1]
    assert loaded["node"].function == functions
    assert (len(report.kept), report.notes) == (4, ())


@pytest.mark.parametrize("node", [*NODES, lambda weight, function, epoch: [weight, Config(epoch)]])
def test_static_data_that_differs_is_reported(tmp_path, node):
    hp.save(tmp_path, {"node": node(jnp.ones(2), None, 7)})
    _, report = load(tmp_path, {"node": node(jnp.ones(2), None, 0)})
    (note,) = report.notes
    (name,) = re.match(r"(node\..+) is \(?0,?\)? here and was \(?7,?\)?: static data is not restored", note).groups()
    assert not load(tmp_path, {"node": node(jnp.ones(2), None, 0)}, ignore=[name])[1].notes
    assert not load(tmp_path, {"node": node(jnp.ones(2), None, 7)})[1].notes


def test_static_data_is_compared_within_a_per_rank_too(tmp_path):
    hp.save(tmp_path, {"own": hp.PerRank([jnp.ones(2), Config(7)])})
    (note,) = load(tmp_path, {"own": hp.PerRank([jnp.ones(2), Config(0)])})[1].notes
    assert note.startswith("own.1.epoch is 0 here and was 7: static data is not restored")
    assert not load(tmp_path, {"own": hp.PerRank([jnp.ones(2), Config(0)])}, ignore=["own.1.epoch"])[1].notes


def test_a_named_tuple_keeps_its_function_only_beside_arrays(tmp_path):
    Model = namedtuple("Model", ["params", "apply"])
    hp.save(tmp_path, Model({"w": jnp.ones(1)}, jnp.sin))
    loaded = hp.load(tmp_path, Model({"w": jnp.zeros(1)}, jnp.cos))
    assert (loaded.params["w"].tolist(), loaded.apply) == ([1], jnp.cos)
    with pytest.raises(hp.HyperparError, match="nothing is pickled"):
        hp.save(tmp_path / "refused", {"transform": optax.adam(0.1)})


def test_a_counter_in_an_nnx_module_is_reported_until_it_is_a_leaf(tmp_path):
    class Counting(nnx.Module):
        def __init__(self, calls):
            self.calls = calls
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    hp.save(tmp_path / "static", Counting(3))
    target = Counting(0)
    target.eval()
    assert load(tmp_path / "static", target)[1].notes[0].startswith("calls is 0 here and was 3:")
    hp.save(tmp_path / "leaf", Counting(nnx.data(3)))
    assert hp.load(tmp_path / "leaf", Counting(nnx.data(0))).calls == 3


def test_arrays_inside_a_function_are_reported_until_a_partial_holds_them(tmp_path):
    def closure(scale):
        return lambda x: scale * x

    for number, make in enumerate([closure, lambda scale: functools.partial(jnp.multiply, scale)]):
        hp.save(tmp_path / str(number), Keyed(jnp.ones(1), make(jnp.ones(2)), 0))
        (note,) = load(tmp_path / str(number), Keyed(jnp.ones(1), make(jnp.zeros(2)), 0))[1].notes
        assert note.startswith("function: a function is not stored, and neither are the arrays")

    hp.save(tmp_path / "partial", {"f": tree_util.Partial(jnp.clip, jnp.arange(3.0), max=jnp.ones(3))})
    loaded, report = load(tmp_path / "partial", {"f": tree_util.Partial(jnp.clip, jnp.zeros(3), max=jnp.zeros(3))})
    assert (loaded["f"]().tolist(), report.notes) == ([0, 1, 1], ())


def test_other_objects_are_stored_reported_or_refused(tmp_path):
    class Opaque:
        def __init__(self, content):
            self.content = content

    generator = np.random.default_rng(0)
    hp.save(tmp_path, Keyed([object(), Opaque(1), generator], None, 0))
    loaded, report = load(tmp_path, Keyed([object(), Opaque(2), np.random.default_rng(1)], None, 0))
    assert loaded.weight[2].random() == generator.random()
    assert report.kept == ("weight.0", "weight.1")
    assert [note.partition(":")[0] for note in report.notes] == ["weight.1"]
    for state in Keyed(Opaque(jnp.ones(2)), None, 0), {"node": Keyed(1, None, 0), "function": jnp.sin}:
        with pytest.raises(hp.HyperparError, match="nothing is pickled"):
            hp.save(tmp_path / "refused", state)


class Adapted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)])
        self.norm = nnx.LayerNorm(4, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.layers[0](x))


def train(model, optimizer):
    def loss(model):
        return ((model(jnp.eye(4)) - 1) ** 4).sum()

    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model))
    return bits(model)


def adapted(wrt):
    model = Adapted()
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=wrt)


def test_trainable_stores_only_the_adapters(tmp_path):
    original, resumed = adapted(nnx.LoRAParam), adapted(nnx.LoRAParam)
    train(*original)
    hp.save(tmp_path, {"model": hp.Trainable(original[0]), "optimizer": original[1]})
    stored = {name for name in hp.read(tmp_path) if name.startswith("model.")}
    assert stored == {"model.layers.0.lora.lora_a", "model.layers.0.lora.lora_b"}
    _, report = load(tmp_path, {"model": hp.Trainable(resumed[0]), "optimizer": resumed[1]})
    assert ("model.norm.scale" in report.kept, report.notes) == (True, ())
    assert train(*resumed) == train(*original)


def test_trainable_is_refused_if_the_optimizer_trains_more(tmp_path):
    wrt = nnx.Any(nnx.LoRAParam, nnx.PathContains("norm"))
    original, resumed = adapted(wrt), adapted(wrt)
    train(*original)
    with pytest.raises(hp.HyperparError, match=r"the optimizer trains model\.norm\."):
        hp.save(tmp_path, {"model": hp.Trainable(original[0]), "optimizer": original[1]})
    frozen = ["model.layers.0.kernel", "model.layers.0.bias"]
    hp.save(tmp_path, {"model": original[0], "optimizer": original[1]}, ignore=frozen)
    hp.load(tmp_path, {"model": resumed[0], "optimizer": resumed[1]}, ignore=frozen)
    assert train(*resumed) == train(*original)


def test_without_adapters_every_param_trains_and_statistics_are_warned_of(tmp_path):
    hp.save(tmp_path, hp.Trainable(nnx.BatchNorm(2, rngs=nnx.Rngs(0))))
    assert hp.read(tmp_path).keys() == {"scale", "bias"}
    (note,) = load(tmp_path, hp.Trainable(nnx.BatchNorm(2, rngs=nnx.Rngs(0))))[1].notes
    assert note.startswith("mean, var: ")
