"""`rules="auto"` between Flax's standard layers and PyTorch's. Matrices are square, so only outputs show a mistake."""

import logging
import re

import flax.linen as linen
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx, serialization
from flax.training.train_state import TrainState
from torch import nn

import hyperpar as hp
from hyperpar.checkpoint import rules as rule_classes
from hyperpar.checkpoint.rules import Fuse, Rename, Transpose, Unstack
from hyperpar.errors import InvalidValueError, MismatchError
from tests.interop.layer_pairs import TOLERANCE, assert_holds, inputs, load, randomised

KEY = jax.random.key(0)
RNGS = nnx.Rngs(0)
VALID = {"padding": "VALID"}
# PyTorch's layer, NNX's, Linen's, and the shape of an input with its channels last.
LAYERS = {
    "dense": (nn.Linear(4, 4), lambda: nnx.Linear(4, 4, rngs=RNGS), lambda: linen.Dense(4), (2, 4)),
    "conv1d": (
        nn.Conv1d(3, 3, 3),
        lambda: nnx.Conv(3, 3, 3, rngs=RNGS, **VALID),
        lambda: linen.Conv(3, 3, **VALID),
        (2, 5, 3),
    ),
    "grouped conv2d": (
        nn.Conv2d(4, 2, (2, 2), groups=2, bias=False),
        lambda: nnx.Conv(4, 2, (2, 2), feature_group_count=2, use_bias=False, rngs=RNGS, **VALID),
        lambda: linen.Conv(2, (2, 2), feature_group_count=2, use_bias=False, **VALID),
        (2, 4, 5, 4),
    ),
    "conv3d": (
        nn.Conv3d(2, 2, 2),
        lambda: nnx.Conv(2, 2, (2, 2, 2), rngs=RNGS, **VALID),
        lambda: linen.Conv(2, (2, 2, 2), **VALID),
        (1, 3, 4, 5, 2),
    ),
    "conv transpose": (
        nn.ConvTranspose2d(2, 3, (3, 2), stride=2),
        lambda: nnx.ConvTranspose(2, 3, (3, 2), (2, 2), rngs=RNGS, **VALID),
        lambda: linen.ConvTranspose(3, (3, 2), (2, 2), **VALID),
        (1, 3, 4, 2),
    ),
    "conv transpose with transpose_kernel": (
        nn.ConvTranspose1d(2, 3, 3),
        lambda: nnx.ConvTranspose(2, 3, 3, transpose_kernel=True, rngs=RNGS, **VALID),
        lambda: linen.ConvTranspose(3, 3, transpose_kernel=True, **VALID),
        (1, 4, 2),
    ),
    "layer norm": (
        nn.LayerNorm(4, eps=1e-6),
        lambda: nnx.LayerNorm(4, rngs=RNGS),
        lambda: linen.LayerNorm(),
        (2, 4),
    ),
    "rms norm": (nn.RMSNorm(4, eps=1e-6), lambda: nnx.RMSNorm(4, rngs=RNGS), lambda: linen.RMSNorm(), (2, 4)),
    "batch norm": (
        nn.BatchNorm1d(4),
        lambda: nnx.BatchNorm(4, use_running_average=True, rngs=RNGS),
        lambda: linen.BatchNorm(use_running_average=True),
        (2, 4),
    ),
    "batch norm without affine": (
        nn.BatchNorm1d(4, affine=False),
        lambda: nnx.BatchNorm(4, use_running_average=True, use_bias=False, use_scale=False, rngs=RNGS),
        lambda: linen.BatchNorm(use_running_average=True, use_bias=False, use_scale=False),
        (2, 4),
    ),
    "prelu": (nn.PReLU(), lambda: nnx.PReLU(), lambda: linen.PReLU(), (2, 4)),
}


class Around(linen.Module):
    """Its one layer gets Linen's automatic name, such as `Dense_0`."""

    make_layer: object

    @linen.compact
    def __call__(self, x):
        return self.make_layer()(x)


def output_of(module, x):
    with torch.no_grad():
        return module(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).numpy()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_computes_the_same_and_goes_back(tmp_path, kind):
    twin, make_nnx, make_linen, input_shape = LAYERS[kind]
    x = inputs(*input_shape)
    expected = output_of(randomised(twin), x)
    hp.save(tmp_path / "torch", twin)

    module, report = load(tmp_path / "torch", make_nnx())
    np.testing.assert_allclose(module(x), expected, **TOLERANCE)
    assert report.rules
    assert not report.notes
    hp.save(tmp_path / "nnx", module, rules="auto")
    assert_holds(tmp_path / "nnx", twin)

    model = Around(make_linen)
    variables = jax.eval_shape(model.init, KEY, x)
    (layer_name,) = next(iter(variables.values()))
    rules = ["auto", Rename(layer_name, "")]
    variables, report = load(tmp_path / "torch", variables, rules)
    np.testing.assert_allclose(model.apply(variables, x), expected, **TOLERANCE)
    assert not report.notes
    hp.save(tmp_path / "linen", variables, rules=rules)
    assert_holds(tmp_path / "linen", twin)


def test_dense_general_joins_its_input_dims_and_its_output_dims(tmp_path):
    twin = randomised(nn.Linear(4, 4, bias=False))
    hp.save(tmp_path, twin)
    module = hp.load(tmp_path, nnx.LinearGeneral((2, 2), (2, 2), axis=(1, 2), use_bias=False, rngs=RNGS), rules="auto")
    x = inputs(3, 4)
    np.testing.assert_allclose(module(x.reshape(3, 2, 2)).reshape(3, 4), output_of(twin, x), **TOLERANCE)


class TorchBlock(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, bias=bias, batch_first=True)
        self.norm = nn.LayerNorm(4, eps=1e-6)
        self.dense = nn.Linear(4, 4, bias=bias)

    def forward(self, x):
        return self.dense(self.norm(self.attention(x, x, x)[0]))


class LinenBlock(linen.Module):
    bias: bool

    @linen.compact
    def __call__(self, x, _):
        boxed = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
        x = linen.MultiHeadDotProductAttention(2, use_bias=self.bias, name="attention")(x)
        x = linen.LayerNorm(name="norm")(x)
        return linen.Dense(4, use_bias=self.bias, kernel_init=boxed, name="dense")(x), None


ATTENTION_RULES = [
    Fuse([f"attention.{part}.{{kind}}" for part in ("query", "key", "value")], "attention.in_proj_{kind}"),
    Rename("attention.out", "attention.out_proj"),
]


@pytest.mark.parametrize(
    ("axis", "bias", "unstacks_first"), [(0, True, True), (0, False, False), (1, True, False), (1, False, True)]
)
def test_scanned_attention_in_partitioned_boxes(tmp_path, axis, bias, unstacks_first):
    twin = randomised(nn.ModuleDict({"layers": nn.Sequential(*(TorchBlock(bias) for _ in range(4)))}))
    hp.save(tmp_path / "torch", twin)
    scan = linen.scan(
        LinenBlock,
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=4,
        metadata_params={linen.PARTITION_NAME: None},
    )
    model = scan(bias)
    x = inputs(2, 3, 4)
    state = {"layers": jax.eval_shape(model.init, KEY, x, None)}
    unstack = Unstack("layers", "layers.{i}", dim=axis)
    rules = [*([unstack, "auto"] if unstacks_first else ["auto", unstack]), *ATTENTION_RULES]

    state, report = load(tmp_path / "torch", state, rules)
    assert not report.notes
    expected = twin["layers"](torch.from_numpy(x)).detach()
    np.testing.assert_allclose(model.apply(state["layers"], x, None)[0], expected, **TOLERANCE)
    hp.save(tmp_path / "linen", state, rules=rules)
    assert_holds(tmp_path / "linen", twin)


def torch_net():
    layers = {"embed": nn.Embedding(4, 4), "block": TorchBlock(True), "stats": nn.BatchNorm1d(4)}
    return randomised(nn.ModuleDict(layers | {"up": nn.ConvTranspose1d(4, 4, 3)}))


def torch_output(net, tokens):
    return net["up"](net["stats"](net["block"](net["embed"](tokens)).mT)).mT


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(4, 4, rngs=rngs)
        self.block = nnx.Dict(
            attention=nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
            norm=nnx.LayerNorm(4, rngs=rngs),
            dense=nnx.Linear(4, 4, rngs=rngs),
        )
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.stats = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, 3, rngs=rngs, **VALID)

    def __call__(self, tokens):
        x = self.block.dense(self.block.norm(self.block.attention(self.embed(tokens))))
        return self.up(self.stats(self.dropout(x)))


TOKENS = np.array([[0, 3, 1], [2, 2, 1]])
NET_RULES = ["auto", *ATTENTION_RULES]


@nnx.jit
def train(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: (model(TOKENS) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def training_state(seed=0):
    model = Net(seed)
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}


ADAM = optax.adam(0.01, eps=1e-4)


def train_in_torch(model, optimizer):
    optimizer.zero_grad()
    loss = torch_output(model, torch.from_numpy(TOKENS)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def test_training_moves_from_pytorch_to_nnx_and_resumes_there(tmp_path):
    twin = torch_net()
    torch_state = {"model": twin, "optimizer": torch.optim.Adam(twin.parameters(), 0.01, eps=1e-4)}
    train_in_torch(**torch_state)
    hp.save(tmp_path / "torch", torch_state)
    expected = [train_in_torch(**torch_state) for _ in range(4)]

    state, report = load(tmp_path / "torch", training_state(), NET_RULES)
    assert report.unused == ("model.stats.num_batches_tracked",)
    assert any("dropout.rngs" in note for note in report.notes)
    losses = [train(**state), train(**state)]
    with hp.Checkpointer(tmp_path / "run", rules=NET_RULES) as checkpoints:
        checkpoints.save(3, state)
    resumed = training_state(seed=1)
    with hp.Checkpointer(tmp_path / "run", rules=NET_RULES) as checkpoints:
        assert not checkpoints.resume(resumed).report.notes
    assert resumed["model"].dropout.rngs.key[...] == state["model"].dropout.rngs.key[...]
    np.testing.assert_allclose([*losses, train(**resumed), train(**resumed)], expected, rtol=1e-4)


@pytest.mark.parametrize("tool", ["hyperpar", "orbax"])
def test_a_checkpoint_with_the_models_own_names_loads_as_it_is(tmp_path, tool):
    saved = Net()
    if tool == "orbax":
        ocp.PyTreeCheckpointer().save(tmp_path / "own", nnx.state(saved))
    else:
        hp.save(tmp_path / "own", saved)
    loaded, report = load(tmp_path / "own", Net(seed=1))
    assert report.rules == ()
    np.testing.assert_array_equal(loaded(TOKENS), saved(TOKENS))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        boxed = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
        x = linen.BatchNorm(use_running_average=True, name="stats")(x)
        return linen.Dense(4, kernel_init=boxed, name="dense")(x)


class StateWithStatistics(TrainState):
    batch_stats: dict


def linen_pair(tmp_path):
    twin = randomised(nn.ModuleDict({"stats": nn.BatchNorm1d(4), "dense": nn.Linear(4, 4)}))
    hp.save(tmp_path / "torch", twin)
    return twin, hp.load(tmp_path / "torch", LinenNet().init(KEY, inputs(2, 4)), rules="auto")


@pytest.mark.parametrize("tool", ["hyperpar", "orbax", "msgpack"])
def test_a_conversion_needs_no_objects(tmp_path, tool):
    twin, variables = linen_pair(tmp_path)
    if tool == "orbax":
        ocp.PyTreeCheckpointer().save(tmp_path / "own", variables)
    elif tool == "msgpack":
        (tmp_path / "own").write_bytes(serialization.to_bytes(variables))
    else:
        hp.save(tmp_path / "own", jax.device_get(variables))
    assert hp.convert(tmp_path / "own", tmp_path / "converted", rules="auto").rules
    assert_holds(tmp_path / "converted", twin)
    assert load(tmp_path / "own", variables)[1].rules == ()


def test_a_training_state_keeps_its_key_and_gains_the_statistics(tmp_path):
    twin, variables = linen_pair(tmp_path)
    state = StateWithStatistics.create(apply_fn=None, tx=ADAM, **variables)
    state = state.apply_gradients(grads=state.params).replace(params=state.params)
    hp.save(tmp_path / "saved", state, rules="auto")
    hp.convert(tmp_path / "saved", tmp_path / "weights", select="params")
    assert_holds(tmp_path / "weights", twin)
    stored = hp.read(tmp_path / "saved")
    np.testing.assert_allclose(stored["opt_state.exp_avg.dense.weight"], stored["params.dense.weight"] / 10, rtol=1e-5)

    hp.save(tmp_path / "own", state)
    hp.convert(tmp_path / "own", tmp_path / "converted", rules="auto")
    for path in ("saved", "converted", "own"):
        loaded = hp.load(tmp_path / path, jax.tree.map(lambda leaf: leaf * 0, state), rules="auto")
        jax.tree.map(np.testing.assert_array_equal, loaded, state)


@pytest.mark.parametrize(
    "rules",
    [
        ["auto", Rename("^params", "model")],
        [Rename("^params", "model"), "auto"],
        ["auto", Rename("^params", "model"), Rename("^batch_stats", "model")],
        ["auto", Rename("^{layer}", "model.{layer}"), Rename("model.params", "model")],
    ],
)
def test_the_users_rules_may_name_the_collections(tmp_path, rules):
    twin, variables = linen_pair(tmp_path)
    hp.save(tmp_path / "saved", variables, rules=rules)
    assert_holds(tmp_path / "saved", nn.ModuleDict({"model": twin}))


def test_the_users_own_rules_for_a_kernel_never_load_it_the_wrong_way_round(tmp_path):
    twin = randomised(nn.ModuleDict({"fc": nn.Linear(4, 4, bias=False)}))
    hp.save(tmp_path, twin)
    state = {"dense": {"kernel": jax.numpy.zeros((4, 4))}}
    with pytest.raises(MismatchError, match=r"missing from the checkpoint as dense\.weight"):
        hp.load(tmp_path, state, rules=["auto", Rename("dense.kernel", "fc.weight")])
    for rules in (["auto", Rename("kernel", "weight")], [Transpose("kernel"), "auto"], ["auto", Transpose("kernel")]):
        loaded = hp.load(tmp_path, state, rules=[*rules, Rename("dense", "fc")])
        np.testing.assert_array_equal(loaded["dense"]["kernel"], twin["fc"].weight.detach().T)


def test_an_ambiguous_kernel_is_refused_with_rules_that_work(tmp_path):
    twin = randomised(nn.ModuleDict({"ConvTranspose_0": nn.ConvTranspose1d(2, 2, 3)}))
    hp.save(tmp_path, twin)
    x = inputs(1, 4, 2)
    for transposes in (False, True):
        model = Around(lambda transposes=transposes: linen.ConvTranspose(2, 3, transpose_kernel=transposes, **VALID))
        variables = jax.eval_shape(model.init, KEY, x)
        with pytest.raises(InvalidValueError, match="cannot tell what kind of layer") as refusal:
            hp.load(tmp_path, variables, rules="auto")
        remedy = eval(re.search(f"transpose_kernel={transposes}: (.*)", str(refusal.value))[1], vars(rule_classes))
        loaded = hp.load(tmp_path, variables, rules=[*remedy, "auto"])
        np.testing.assert_allclose(model.apply(loaded, x), output_of(twin["ConvTranspose_0"], x), **TOLERANCE)


def test_the_stored_shape_settles_what_a_save_refuses(tmp_path):
    twin = randomised(nn.ModuleDict({"mix": nn.Linear(6, 4, bias=False)}))
    hp.save(tmp_path / "torch", twin)
    state = hp.load(tmp_path / "torch", {"mix": {"kernel": jax.numpy.zeros((2, 3, 4))}}, rules="auto")
    np.testing.assert_array_equal(state["mix"]["kernel"].reshape(6, 4), twin["mix"].weight.detach().T)
    with pytest.raises(InvalidValueError, match=r"mix\.kernel .* add an Unstack"):
        hp.save(tmp_path / "saved", state, rules="auto")
    hp.save(tmp_path / "saved", state, rules=["auto", Unstack("mix", "mix.{i}")])
    np.testing.assert_array_equal(hp.read(tmp_path / "saved")["mix.1.weight"], state["mix"]["kernel"][1].T)


def test_a_guess_is_never_silent(tmp_path, caplog):
    state = {"stem": {"kernel": jax.numpy.zeros((3, 3, 4, 4))}}
    with caplog.at_level(logging.WARNING, "hyperpar"):
        hp.save(tmp_path / "saved", state, rules="auto")
    assert "stem.kernel: taken for Conv" in caplog.text
    hp.save(tmp_path / "torch", {"stem": nn.ConvTranspose2d(4, 4, 3, bias=False)})
    assert "stem.kernel: taken for Conv" in load(tmp_path / "torch", state)[1].notes[0]


def test_other_things_with_the_same_names_are_left_alone(tmp_path):
    layers = {name: nn.ParameterDict({name: torch.ones(2, 2)}) for name in ("scale", "kernel", "embedding", "gamma")}
    layers["norm"] = nn.ParameterDict({"gamma": torch.ones(2), "beta": torch.ones(2)})
    ones = jax.numpy.ones(2)
    others = {
        "torch": nn.ModuleDict(layers),
        "state_dict": nn.ModuleDict(layers).state_dict(),
        "loss": {"scale": jax.numpy.ones(())},
        "observations": {"mean": ones, "var": ones},
        "settings": {"scale": 2.0},
    }
    hp.save(tmp_path / "own", others)
    state = others | {
        "flax": {"scale": ones, "layers": {"0": {"scale": ones}, "1": {"scale": ones}, "x": {"scale": 1}}}
    }
    hp.save(tmp_path / "auto", state, rules="auto")
    added = set(hp.read(tmp_path / "auto")) ^ set(hp.read(tmp_path / "own"))
    assert added == {"flax.scale", "flax.layers.0.weight", "flax.layers.1.weight", "flax.layers.x.scale"}
    assert hp.convert(tmp_path / "own", tmp_path / "converted", rules="auto").rules == []


def test_a_trainable_part_knows_its_layers(tmp_path):
    twin = randomised(nn.ModuleDict({"up": nn.ConvTranspose1d(2, 2, 3)}))
    hp.save(tmp_path, twin)
    model = nnx.Dict(up=nnx.ConvTranspose(2, 2, 3, rngs=RNGS, **VALID))
    hp.load(tmp_path, hp.Trainable(model), rules="auto")
    np.testing.assert_allclose(model.up(inputs(1, 4, 2)), output_of(twin["up"], inputs(1, 4, 2)), **TOLERANCE)
