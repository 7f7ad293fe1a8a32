"""Another framework's run goes on in Flax, after an export to Orbax that is like the Flax program's checkpoint."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Transpose
from tests.fixtures.release_1 import trainers
from tests.fixtures.release_1.trainers import MindSpore, Optax, Torch, arrays, trained
from tests.interop.test_released_optimizers import BY_NAME, FOLDER, assert_goes_on, loaded

INPUTS = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
TO_FLAX = [Transpose("weight"), Rename("weight", "kernel")]


def orbax_save(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def restored(path, rule):
    trainer = Optax(rule, seed=1)
    trainer.state = ocp.StandardCheckpointer().restore(path, trainer.state)
    return trainer


@pytest.mark.parametrize("rule", ["adam", "sgd"])
@pytest.mark.parametrize("framework", [Torch, MindSpore])
def test_the_usual_form_needs_no_like(tmp_path, framework, rule):
    hp.save(tmp_path / "own", trained(framework(rule)).state)
    conversion = hp.convert(tmp_path / "own", tmp_path / "out", to="orbax")
    assert conversion.left_out == []
    assert any(f"optax.{rule}" in note and "--like" in note for note in conversion.notes)
    assert_goes_on(restored(tmp_path / "out", rule), trained(framework(rule)))
    assert_goes_on(loaded(framework(rule, seed=1), tmp_path / "out"), trained(framework(rule)), tolerance=0)


@pytest.mark.parametrize("rule", ["adam", "sgd"])
@pytest.mark.parametrize("source", BY_NAME)
def test_the_first_releases_checkpoints_take_a_like(tmp_path, source, rule):
    like = Optax(rule, seed=2)
    like.update(arrays(3))
    orbax_save(tmp_path / "like", like.state)
    hp.convert(FOLDER / f"{rule}_{source}", tmp_path / "out", like=tmp_path / "like")
    assert_goes_on(restored(tmp_path / "out", rule), trained(Torch(rule)))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return nn.Dense(2, name="head")(nn.tanh(nn.Dense(3, name="body", kernel_init=boxed)(inputs)))


class NnxNet(nnx.Module):
    def __init__(self):
        self.body = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(3, 2, rngs=nnx.Rngs(1))

    def __call__(self, inputs):
        return self.head(nnx.tanh(self.body(inputs)))


def torch_state():
    """The body's bias is frozen."""
    torch.manual_seed(0)
    net = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 3), "head": torch.nn.Linear(3, 2)})
    net.body.bias.requires_grad = False
    groups = [{"params": [net.body.weight]}, {"params": net.head.parameters()}]
    optimizer = torch.optim.AdamW(groups, 0.1, trainers.BETAS, weight_decay=0.1)
    return {"net": net, "optim": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)}


def torch_step(net, optim, scheduler):
    optim.zero_grad()
    loss = net.head(net.body(torch.tensor(INPUTS)).tanh()).square().mean()
    loss.backward()
    optim.step()
    scheduler.step()
    return loss.item()


@pytest.fixture
def later_losses(tmp_path):
    """Saves a PyTorch run at step 3, and gives the losses of its next steps."""
    state = torch_state()
    for _ in range(3):
        torch_step(**state)
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(3, state)
    return [torch_step(**state) for _ in range(3)]


def same_rule():
    def label(path, _):
        return "frozen" if "body" in str(path) and "bias" in str(path) else "trained"

    labels = partial(jax.tree_util.tree_map_with_path, label)
    adamw = optax.adamw(optax.exponential_decay(0.1, 1, 0.8), *trainers.BETAS, weight_decay=0.1)
    return optax.multi_transform({"trained": adamw, "frozen": optax.set_to_zero()}, labels)


def test_a_pytorch_run_goes_on_in_a_train_state(tmp_path, later_losses):
    net = LinenNet()
    state = TrainState.create(apply_fn=net.apply, params=net.init(jax.random.key(0), INPUTS)["params"], tx=same_rule())
    with ocp.CheckpointManager(tmp_path / "like") as manager:
        manager.save(0, args=ocp.args.Composite(state=ocp.args.StandardSave(state)))
    conversion = hp.convert(tmp_path / "run", tmp_path / "out", like=tmp_path / "like", rules=TO_FLAX)
    assert {name.partition(".")[0] for name in conversion.left_out} == {"scheduler"}

    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert manager.latest_step() == 3
        state = manager.restore(3, args=ocp.args.Composite(state=ocp.args.StandardRestore(state))).state
    assert state.step == 3
    loss_and_gradients = jax.jit(jax.value_and_grad(lambda params: (net.apply({"params": params}, INPUTS) ** 2).mean()))
    for expected in later_losses:
        loss, gradients = loss_and_gradients(state.params)
        state = jax.jit(TrainState.apply_gradients)(state, grads=gradients)
        assert loss == pytest.approx(expected, rel=1e-4)


def test_a_pytorch_run_goes_on_in_nnx(tmp_path, later_losses):
    model = NnxNet()
    optimizer = nnx.Optimizer(model, same_rule(), wrt=nnx.Param)
    hp.save(tmp_path / "like", {"model": model, "optimizer": optimizer})
    hp.convert(tmp_path / "run", tmp_path / "out", to="orbax", like=tmp_path / "like", rules=TO_FLAX)
    target = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    state = ocp.StandardCheckpointer().restore(tmp_path / "out", target)
    nnx.update(model, state["model"])
    nnx.update(optimizer, state["optimizer"])
    assert optimizer.step[...] == 3

    @nnx.jit
    def train(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(INPUTS) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    assert [train(model, optimizer) for _ in later_losses] == pytest.approx(later_losses, rel=1e-4)


def test_hyperpar_still_resumes_an_export_in_pytorch(tmp_path, later_losses):
    hp.convert(tmp_path / "run", tmp_path / "out", to="orbax")
    source, export = hp.read(tmp_path / "run"), hp.read(tmp_path / "out")
    assert set(export) == set(source)
    state = torch_state()
    hp.load(tmp_path / "out", state)
    assert [torch_step(**state) for _ in later_losses] == later_losses


def test_a_pytorch_tensor_does_not_hide_a_jax_programs_structure(tmp_path):
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    params = {"mlp.0": {"w": jax.numpy.ones(2)}}
    generator = torch.Generator().get_state()
    states = {"nnx": {"model": model}, "optax": {"params": params, "opt_state": optax.adamw(0.1).init(params)}}
    targets = states | {"nnx": {"model": nnx.state(model)}}
    for name, state in states.items():
        hp.save(tmp_path / name, state | {"generator": generator})
        assert hp.convert(tmp_path / name, tmp_path / f"{name}_out", to="orbax").notes == []
        target = targets[name] | {"generator": generator.numpy()}
        found = ocp.StandardCheckpointer().restore(tmp_path / f"{name}_out", jax.tree.map(np.zeros_like, target))
        jax.tree.map(np.testing.assert_array_equal, found, target)
