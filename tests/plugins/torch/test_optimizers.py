import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import hyperpar as hp
from hyperpar.testing import run_ranks

INPUT = torch.arange(12.0).reshape(4, 3) / 10


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))


def build(make=optim.Adam, seed=0, **options):
    model = network(seed)
    return {"optim": make(model.parameters(), **options), "model": model}


def train(state, steps=2, layers=slice(None)):
    def closure():
        state["optim"].zero_grad()
        loss = (state["model"][layers](INPUT) - 1).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        if isinstance(state["optim"], optim.SparseAdam):
            closure()
            for parameter in state["model"].parameters():
                parameter.grad = parameter.grad.to_sparse()
        state["optim"].step(None if isinstance(state["optim"], optim.SparseAdam) else closure)
    return state


def described(value):
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(described, value))
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else (type(value), value)


def contents(state):
    return described({key: value.state_dict() for key, value in state.items()})


EVERY = [(make, {}) for make in vars(optim).values() if make in optim.Optimizer.__subclasses__()]
VARIANTS = [
    (optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.6)}),
    (optim.Adam, {"fused": True}),
    (optim.Adam, {"lr": torch.tensor(0.25), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    (optim.LBFGS, {"max_iter": 2, "lr": 0.1}),
]


@pytest.mark.parametrize(("make", "options"), EVERY + VARIANTS)
@pytest.mark.parametrize(("saved_steps", "target_steps"), [(2, 0), (2, 1), (0, 1)])
def test_training_continues_exactly(tmp_path, make, options, saved_steps, target_steps):
    unbroken, source = (train(build(make, **copy.deepcopy(options)), saved_steps) for _ in range(2))
    hp.save(tmp_path, source)
    target = train(build(make, seed=1, lr=0.5, **({"fused": True} if "fused" in options else {})), target_steps)
    assert hp.load(tmp_path, target) is target
    assert contents(target) == contents(source) == contents(unbroken)
    assert contents(train(target)) == contents(train(source)) == contents(train(unbroken))


def test_stored_names(tmp_path):
    state = train(build(lr=0.5))
    hp.save(tmp_path, {"optim": state["optim"], "model": torch.compile(state["model"])})
    stored = hp.read(tmp_path)
    prefixes = ["model", "optim.exp_avg", "optim.exp_avg_sq", "optim.step", "optim.hyperparameters"]
    assert set(stored) == {f"{prefix}.{layer}.weight" for prefix in prefixes for layer in (0, 2)}
    assert described(stored["optim.step.0.weight"]) == (int, 2)
    assert json.loads(stored["optim.hyperparameters.2.weight"])["hyperparameters"]["lr"] == 0.5


def test_an_unused_layer_still_has_no_state(tmp_path):
    source = train(build(), layers=slice(1))
    hp.save(tmp_path, source)
    for target in build(seed=1), train(build(seed=1)):
        hp.load(tmp_path, target)
        assert target["model"][2].weight not in target["optim"].state
        assert contents(target) == contents(source)


def test_a_scheduler_continues(tmp_path):
    def scheduled(lr):
        state = build(lr=lr)
        return state | {"scheduler": optim.lr_scheduler.CosineAnnealingLR(state["optim"], 10)}

    source, target = train(scheduled(0.5)), scheduled(0.1)
    source["scheduler"].step()
    hp.save(tmp_path, source)
    assert contents(hp.load(tmp_path, target)) == contents(source)


def test_several_models_ties_and_named_parameters(tmp_path):
    first, second = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), nn.Linear(2, 2, False)
    first[1].weight = first[0].weight
    both = optim.Adagrad([*second.parameters(), *first.parameters()])
    hp.save(tmp_path / "a", {"optim": both, "second": second, "first": first})
    assert {name for name in hp.read(tmp_path / "a") if ".sum." in name} == {
        "optim.sum.first.0.weight",
        "optim.sum.second.weight",
    }
    hp.save(tmp_path / "b", optim.Adagrad(second.named_parameters()))
    assert "sum.weight" in hp.read(tmp_path / "b")
    with pytest.raises(hp.HyperparError, match=r"parameter 0, of shape \[2, 2\], is not in the state"):
        hp.save(tmp_path / "c", {"optim": both, "first": first})


def test_a_wrapper_prefix_is_matched(tmp_path):
    source = train(build())
    hp.save(tmp_path, source | {"model": nn.DataParallel(source["model"]).state_dict()})
    assert contents(hp.load(tmp_path, build(seed=1))) == contents(source)


def test_a_failed_or_partial_load_leaves_the_optimizer_alone(tmp_path):
    source, target = train(build()), build(seed=1, lr=0.5)
    hp.save(tmp_path / "all", source)
    hp.save(tmp_path / "weights", {"model": source["model"]})
    before = contents(target)
    with pytest.raises(hp.HyperparError, match="extra: missing"):
        hp.load(tmp_path / "all", target | {"extra": 1})
    with pytest.raises(hp.HyperparError, match=r"optim\.hyperparameters\.0\.weight: missing"):
        hp.load(tmp_path / "weights", target)
    assert contents(target) == before
    hp.load(tmp_path / "all", target, ignore="optim")
    hp.load(tmp_path / "weights", target, strict=False)
    assert contents(target)["optim"] == before["optim"]
    hp.load(tmp_path / "all", target, ignore="optim.hyperparameters")
    assert contents(target)["optim"]["state"] == contents(source)["optim"]["state"]
    assert target["optim"].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [(optim.RMSprop, "only Adam, AdamW and SGD"), (optim.SGD, r"exp_avg\.0\.weight: stored, but unused")],
)
def test_another_optimizers_state_is_refused(tmp_path, make, message):
    hp.save(tmp_path, train(build()))
    with pytest.raises(hp.HyperparError, match=message):
        hp.load(tmp_path, build(make))


def test_an_optimizer_with_its_own_state_dict_keeps_it(tmp_path):
    class Counting(optim.Adam):
        def state_dict(self):
            return super().state_dict() | {"extra": 7}

    source = train(build(Counting))
    hp.save(tmp_path, source)
    assert hp.read(tmp_path)["optim.extra"] == 7
    assert contents(hp.load(tmp_path, build(Counting))) == contents(source)


def test_a_zero3_parameter_is_refused(tmp_path):
    model = network()
    model[0].weight.ds_id = 0
    with pytest.raises(hp.HyperparError, match="ZeRO-3"):
        hp.save(tmp_path, model)


def test_four_ranks_then_two(tmp_path):
    job = Path(__file__).with_name("job_optimizers.py")
    on_four = ["seeds", "save_fsdp_and_zero", "save_plain_shards"]
    for world_size, checks in (4, on_four), (2, ["load_each_as_the_other", "load_plain_shards", "stages"]):
        outputs = run_ranks([sys.executable, job, tmp_path, *checks], world_size, timeout=240)
        assert [output.split() for output in outputs] == [checks] * world_size


def test_reordered_groups_are_noted(tmp_path):
    def built(order):
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": optim.SGD([{"params": [p]} for p in model.parameters()][::order], 0.1)}

    hp.save(tmp_path, built(1))
    reports = []
    for order in (1, -1):
        hp.load(tmp_path, built(order), on_report=reports.append)
    assert [len(report.notes) for report in reports] == [0, 1]


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_of_a_tensor_rate_loads_past_its_milestone(tmp_path):
    def built():
        model, kinds = nn.Linear(2, 2), optim.lr_scheduler
        optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.01))
        parts = [kinds.LinearLR(optimizer, 0.1, total_iters=3), kinds.CosineAnnealingLR(optimizer, 9)]
        return {"model": model, "optimizer": optimizer, "scheduler": kinds.SequentialLR(optimizer, parts, [3])}

    saved = built()
    for _ in range(4):
        saved["scheduler"].step()
    hp.save(tmp_path, saved)
    loaded = hp.load(tmp_path, built())
    for state in (saved, loaded):
        state["scheduler"].step()
    assert loaded["optimizer"].param_groups[0]["lr"] == saved["optimizer"].param_groups[0]["lr"]


@pytest.mark.parametrize("key", ["low", "weight"])
@pytest.mark.parametrize("converted", [False, True])
def test_a_key_called_moments_is_not_taken_for_an_optimizers(tmp_path, key, converted):
    model = torch.nn.Linear(2, 1, bias=False)
    hp.save(tmp_path / "saved", {"model": model, "moments": {key: torch.full((1, 2), 7.0)}})
    hp.convert(tmp_path / "saved", tmp_path / "converted")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    target = {"model": model, "moments": {key: torch.zeros(1, 2)}, "optimizer": optimizer}
    loaded = hp.load(tmp_path / ("converted" if converted else "saved"), target, strict=False)
    assert loaded["moments"][key].tolist() == [[7, 7]]
    assert not any(optimizer.state.values())
