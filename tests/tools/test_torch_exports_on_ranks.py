"""Exports continue on two ranks, in DeepSpeed and under FSDP2. DeepSpeed's own runs were saved on three."""

# ruff: noqa: F811 (fixtures)

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hyperpar as hp
from tests.support.dcp_programs import AppState
from tests.tools.deepspeed_model import (
    GLOBAL_BATCH,
    LAST_STEP,
    SAVED_STEP,
    Model,
    batch,
    make_optimizer,
    make_scheduler,
)
from tests.tools.deepspeed_written import expected_of, fresh_state, run_job, runs  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FROM_DEEPSPEED = [
    ("zero3", 1),
    ("zero1", 3),
    ("zero2_fused", 2),
    ("zero3_bf16", 2),
    ("zero3_bf16", 3),
]
FROM_PYTORCH = [("adamw", 1), ("adamw", 3), ("sgd", 2), ("from_dcp", 3), ("like", 2)]
LOADS = [*FROM_DEEPSPEED, *FROM_PYTORCH, ("weights", 3)]


def plain_run(name, path):
    """Saves at `SAVED_STEP`, and returns the later losses."""
    model = Model(seed=0)
    optimizer = make_optimizer(name, model)
    scheduler = make_scheduler(optimizer)
    losses = []
    for step in range(LAST_STEP):
        if step == SAVED_STEP:
            others = {"scheduler": scheduler, "epoch": 2, "order": torch.arange(4)}
            with hp.Checkpointer(path) as checkpoints:
                checkpoints.save(step, {"model": model, "optimizer": optimizer, **others})
            dcp.save({"app": AppState(model, optimizer), **others}, checkpoint_id=f"{path}_dcp")
        losses.append(model(batch(step)))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return [loss.item() for loss in losses[SAVED_STEP:]]


@pytest.fixture(scope="module")
def continued(runs, tmp_path_factory):
    """What the job found, and the losses of the unbroken runs."""
    root = tmp_path_factory.mktemp("exports")
    losses = {name: plain_run(name, root / name) for name in ("adamw", "sgd")}
    for name in ("adamw", "sgd"):
        hp.convert(root / name, root / "deepspeed" / name, to="deepspeed")
    hp.convert(root / "adamw", root / "dcp" / "adamw", to="dcp")
    for name in dict(FROM_DEEPSPEED):
        hp.convert(runs / name, root / "deepspeed" / name, to="deepspeed")
    hp.convert(root / "adamw_dcp", root / "deepspeed" / "from_dcp", to="deepspeed")
    hp.convert(root / "adamw_dcp", root / "deepspeed" / "like", like=runs / "zero2")
    hp.convert(root / "adamw", root / "deepspeed" / "weights", to="deepspeed", ignore=["optimizer"])
    hp.convert(root / "adamw", root / "dcp" / "app", like=root / "adamw_dcp")
    for name in ("zero3", "zero2_fused", "zero1_sgd"):
        hp.convert(runs / name, root / "dcp" / name, to="dcp")
    run_job("job_torch_exports.py", root, 2, json.dumps(LOADS))
    return json.loads((root / "results.json").read_text()), losses


@pytest.mark.parametrize(("name", "stage"), FROM_PYTORCH)
def test_deepspeed_continues_a_pytorch_run(continued, name, stage):
    results, losses = continued
    found = results[f"{name} {stage}"]
    assert found["losses"] == pytest.approx(losses.get(name, losses["adamw"]), rel=1e-5)
    assert (found["step"], found["epoch"], found["order"]) == (SAVED_STEP, 2, [0, 1, 2, 3])


@pytest.mark.parametrize(("name", "stage"), FROM_DEEPSPEED)
def test_deepspeed_continues_its_own_run_at_another_size(runs, continued, name, stage):
    found = continued[0][f"{name} {stage}"]
    assert found["losses"] == pytest.approx(expected_of(runs, name)["losses"], rel=1e-2 if "bf16" in name else 1e-5)
    assert (found["step"], found["samples"], found["epoch"]) == (SAVED_STEP, SAVED_STEP * GLOBAL_BATCH, 2)


def test_deepspeed_starts_from_weights_alone(continued):
    results, losses = continued
    assert results["weights 3"]["losses"][0] == pytest.approx(losses["adamw"][0], rel=1e-5)


@pytest.mark.parametrize("name", ["adamw", "app", "zero3", "zero2_fused", "zero1_sgd"])
def test_fsdp_continues_from_dcp(runs, continued, name):
    results, losses = continued
    expected = expected_of(runs, name)["losses"] if "zero" in name else losses["adamw"]
    assert results[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("to", ["dcp", "deepspeed"])
def test_the_master_weights_are_exported(runs, tmp_path, to):
    hp.convert(runs / "zero3_bf16", tmp_path / "export", to=to)
    masters = expected_of(runs, "zero3_bf16")["fp32"]
    loaded = hp.load(tmp_path / "export", fresh_state())
    torch.testing.assert_close(loaded["model"].state_dict(), masters, rtol=0, atol=0, check_dtype=False)
    if to == "deepspeed":
        stored = torch.load(tmp_path / "export" / f"global_step{SAVED_STEP}_universal" / "zero" / "gain" / "fp32.pt")
        assert torch.equal(stored["param"], masters["gain"])
