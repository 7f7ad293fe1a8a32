"""`rules="auto"` in a conversion leads to the conventions of `like`. Matrices are square, so outputs are compared."""

from contextlib import suppress

import flax.linen as linen
import jax
import mindspore as ms
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training import train_state

import hyperpar as hp
from hyperpar.checkpoint import rules
from hyperpar.checkpoint.rules import Rename, Split, Stack
from tests.interop.layer_pairs import TOLERANCE, inputs, randomised
from tests.plugins.mindspore.exporting import load_into

TOKENS = np.array([[0, 2, 1, 1], [2, 2, 0, 1]])
RATE = 0.02
MOMENTUM = 0.9


def orbax_save(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def orbax_restore(path, state):
    return ocp.StandardCheckpointer().restore(path, state)


def forward(net, tokens):
    """For PyTorch and MindSpore. The net's own `gamma` and `scale` have names that standard layers have too."""
    channels_first = net.stats(net.conv(net.embed(tokens).swapaxes(1, 2)))
    return net.head(net.norm(channels_first.swapaxes(1, 2))) * net.gamma * net.scale


class Torch:
    def __init__(self):
        layers = {"embed": torch.nn.Embedding(3, 3), "conv": torch.nn.Conv1d(3, 3, 3), "norm": torch.nn.LayerNorm(3)}
        layers |= {"stats": torch.nn.BatchNorm1d(3), "head": torch.nn.Linear(3, 3)}
        self.net = torch.nn.ModuleDict(layers)
        self.net.gamma = torch.nn.Parameter(torch.ones(3))
        self.net.scale = torch.nn.Parameter(torch.ones(3))
        randomised(self.net)
        self.net.gamma.data += 1
        self.net.scale.data += 1
        self.optimizer = torch.optim.SGD(self.net.parameters(), RATE, MOMENTUM)

    def step(self):
        self.optimizer.zero_grad()
        loss = (forward(self.net, torch.tensor(TOKENS)) - torch.arange(3)).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def save(self, path, by_hyperpar):
        hp.save(path, {"net": self.net, "optim": self.optimizer})


class MindSpore:
    format = "mindspore"

    def __init__(self):
        with suppress(SystemError):  # beside JAX's NumPy 2, MindSpore's first operation with a number fails
            ms.Tensor([1.0]) * 2.0
        self.net = net = ms.nn.Cell()
        net.embed = ms.nn.Embedding(3, 3)
        net.conv = ms.nn.Conv1d(3, 3, 3, pad_mode="valid", has_bias=True)
        net.stats = ms.nn.BatchNorm1d(3)
        net.norm = ms.nn.LayerNorm([3], epsilon=1e-5)
        net.head = ms.nn.Dense(3, 3)
        net.gamma = ms.Parameter(np.ones(3, "float32"), name="gamma")
        net.scale = ms.Parameter(np.ones(3, "float32"), name="scale")
        self.optimizer = ms.nn.Momentum(net.trainable_params(), RATE, MOMENTUM)

    def step(self):
        def loss_of():
            return (forward(self.net, ms.Tensor(TOKENS)) - ms.ops.arange(3.0)).square().mean()

        loss, gradients = ms.value_and_grad(loss_of, None, self.optimizer.parameters)()
        self.optimizer(gradients)
        return loss.item()

    def save(self, path, by_hyperpar):
        if by_hyperpar:
            hp.save(path, {"model": self.net, "optimizer": self.optimizer})
        else:
            ms.save_checkpoint(ms.nn.TrainOneStepCell(self.net, self.optimizer), str(path))

    def open(self, path):
        load_into(ms.load_checkpoint(str(path)), self.net, self.optimizer)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Conv(3, (3,), padding="VALID", name="conv")(linen.Embed(3, 3, name="embed")(tokens))
        x = linen.BatchNorm(use_running_average=True, name="stats")(x)
        x = linen.Dense(3, name="head")(linen.LayerNorm(1e-5, name="norm")(x))
        return x * self.param("gamma", linen.initializers.ones, 3) * self.param("scale", linen.initializers.ones, 3)


class TrainState(train_state.TrainState):
    batch_stats: dict


SGD = optax.sgd(RATE, MOMENTUM)
INIT = jax.jit(LinenNet().init)


@jax.jit
def linen_step(state):
    def loss_of(params):
        outputs = LinenNet().apply({"params": params, "batch_stats": state.batch_stats}, TOKENS)
        return ((outputs - np.arange(3)) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return loss, state.apply_gradients(grads=gradients)


class Linen:
    format = "orbax"

    def __init__(self):
        self.state = TrainState.create(apply_fn=None, tx=SGD, **INIT(jax.random.key(0), TOKENS))

    def step(self):
        loss, self.state = linen_step(self.state)
        return float(loss)

    def save(self, path, by_hyperpar):
        (hp.save if by_hyperpar else orbax_save)(path, self.state)

    def open(self, path):
        self.state = orbax_restore(path, self.state)


@pytest.mark.parametrize("by_hyperpar", [False, True])
@pytest.mark.parametrize("route", [(Linen, MindSpore, MindSpore), (MindSpore, Linen, Linen)])
def test_training_goes_on_through_the_frameworks(tmp_path, route, by_hyperpar):
    unbroken = Torch()
    expected = [unbroken.step() for _ in range(8)]
    run = Torch()
    losses = [run.step(), run.step()]
    for leg, framework in enumerate(route):
        source, like, export = (tmp_path / f"{name}{leg}.ckpt" for name in ("source", "like", "export"))
        run.save(source, by_hyperpar)
        run = framework()
        run.save(like, by_hyperpar)
        result = hp.convert(source, export, to=run.format, like=like, rules="auto")
        assert not [note for note in result.notes if "no model" in note or "matches nothing" in note]
        assert bool(result.rules) == (leg < 2)
        run.open(export)
        losses += [run.step(), run.step()]
    np.testing.assert_allclose(losses, expected, rtol=1e-3)


@pytest.mark.parametrize("framework", ["torch", "flax"])
def test_like_tells_a_conv1d_from_a_conv2d_of_one_row(tmp_path, framework):
    source = ms.nn.Cell()
    source.square = ms.nn.Conv2d(2, 2, 2, has_bias=True)
    source.row = ms.nn.Conv2d(2, 2, (1, 2), has_bias=True)
    source.line = ms.nn.Conv1d(2, 2, 2, has_bias=True)
    hp.save(tmp_path / "source", {"net": source})
    expected = {name: layer.weight.asnumpy() for name, layer in source.name_cells().items()}
    expected["line"] = expected["line"][:, :, 0]
    key, zeros = "weight", torch.zeros
    if framework == "flax":
        key, zeros = "kernel", jax.numpy.zeros
        expected = {name: np.moveaxis(weight, (0, 1), (-1, -2)) for name, weight in expected.items()}
    like = {name: {key: zeros(weight.shape), "bias": zeros(2)} for name, weight in expected.items()}
    hp.save(tmp_path / "like", {"params": like})

    result = hp.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "like", rules="auto")
    assert not [note for note in result.notes if "Conv1d" in note]
    for name, weight in expected.items():
        np.testing.assert_array_equal(hp.read(tmp_path / "out")[f"params.{name}.{key}"], weight, strict=True)


def test_a_weight_that_mindspore_stores_once_gets_all_its_tied_names(tmp_path):
    net = ms.nn.SequentialCell(ms.nn.Embedding(3, 3), ms.nn.Dense(3, 3))
    net[1].weight = net[0].embedding_table
    ms.save_checkpoint(net, str(tmp_path / "net.ckpt"))
    twin = torch.nn.Sequential(torch.nn.Embedding(3, 3), torch.nn.Linear(3, 3))
    twin[1].weight = twin[0].weight
    hp.save(tmp_path / "like", twin)
    result = hp.convert(tmp_path / "net.ckpt", tmp_path / "out", like=tmp_path / "like", rules="auto")
    assert result.left_out == []
    for name in ("0.weight", "1.weight"):
        np.testing.assert_array_equal(hp.read(tmp_path / "out")[name], net[0].embedding_table.asnumpy())


def converted(tmp_path, twin, like, given="auto"):
    hp.save(tmp_path / "torch", {"model": twin})
    orbax_save(tmp_path / "like", like)
    hp.convert(tmp_path / "torch", tmp_path / "out", like=tmp_path / "like", rules=given)
    return orbax_restore(tmp_path / "out", like)


def test_attention_gets_its_heads(tmp_path):
    twin = randomised(torch.nn.MultiheadAttention(4, 2, batch_first=True))
    model = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    given = [Rename("in_proj_{key}", "in.{key}"), Split("in", ["query", "key", "value"]), Rename("out_proj", "out")]
    nnx.update(model, converted(tmp_path, twin, nnx.state(model), ["auto", *given]))
    x = inputs(1, 3, 4)
    np.testing.assert_allclose(model(x), twin(*[torch.tensor(x)] * 3)[0].detach(), **TOLERANCE)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_doubt_is_an_error_whose_rules_work(tmp_path, transpose_kernel):
    twin = randomised(torch.nn.Sequential(torch.nn.ConvTranspose1d(3, 3, 3)))
    layer = linen.ConvTranspose(3, (3,), padding="VALID", transpose_kernel=transpose_kernel)
    x = inputs(1, 4, 3)
    like = {"params": {"ConvTranspose_0": layer.init(jax.random.key(0), x)["params"]}}
    given = ["auto", Rename("0", "ConvTranspose_0")]
    with pytest.raises(hp.HyperparError, match="cannot tell") as caught:
        converted(tmp_path, twin, like, given)
    offered = str(caught.value).partition(f"transpose_kernel={transpose_kernel}: ")[2].splitlines()[0]
    found = converted(tmp_path / "again", twin, like, given + eval(offered, vars(rules)))
    expected = twin(torch.tensor(x).mT).mT.detach()
    np.testing.assert_allclose(layer.apply({"params": found["params"]["ConvTranspose_0"]}, x), expected, **TOLERANCE)


def test_scanned_layers_are_stacked_by_the_user(tmp_path):
    twin = randomised(torch.nn.ModuleDict({"layers": torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))}))
    like = {"params": {"layers": {"kernel": np.zeros((3, 3, 3), "float32"), "bias": np.zeros((3, 3), "float32")}}}
    found = converted(tmp_path, twin, like, ["auto", Stack("layers.{i}", "layers")])["params"]["layers"]
    x = inputs(2, 3)
    expected = twin.layers[1](torch.tensor(x)).detach()
    np.testing.assert_allclose(x @ found["kernel"][1] + found["bias"][1], expected, **TOLERANCE)


@pytest.mark.parametrize("name", ["c_proj", "out"])
@pytest.mark.parametrize("key", ["kernel", "weight"])
def test_gpt2s_square_matrix_goes_with_its_block(tmp_path, key, name):
    def as_in_like(matrix):
        return matrix if key == "kernel" else matrix.T

    fused, square = inputs(2, 6), inputs(2, 2)
    hp.save(tmp_path / "gpt2", {"h.0.attn.c_attn.weight": fused, "h.0.attn.c_proj.weight": square})
    like = {f"h.0.attn.c_attn.{key}": as_in_like(fused), f"h.0.attn.{name}.{key}": square}
    framework = jax.numpy.asarray if key == "kernel" else ms.Tensor
    hp.save(tmp_path / "like", {own: framework(np.zeros(array.shape, "float32")) for own, array in like.items()})
    hp.convert(tmp_path / "gpt2", tmp_path / "out", like=tmp_path / "like", rules=["auto", Rename("c_proj", name)])
    np.testing.assert_array_equal(hp.read(tmp_path / "out")[f"h.0.attn.{name}.{key}"], as_in_like(square))
