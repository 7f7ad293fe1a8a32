"""Run on each rank, this continues exports in DeepSpeed and under FSDP2, without hyperpar, and prints the results."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from deepspeed_model import LAST_STEP, SAVED_STEP, Model, batch, groups_of, make_optimizer, make_scheduler
from job_deepspeed_runs import BF16, UncompiledFusedAdam, join, start, train, zero
from torch.distributed.fsdp import fully_shard
from updates import update

sys.path.append(str(Path(__file__).parents[1] / "support"))
from dcp_programs import AppState, dcp_load

UNIVERSAL = {"checkpoint": {"load_universal": True}}


def in_deepspeed(export, stage):
    model = Model(seed=1)
    # A universal load passes over frozen parameters, so this follows the export's note.
    (model_file,) = export.glob("*/mp_rank_00_model_states.pt")
    model.up.weight.data.copy_(torch.load(model_file)["module"]["up.weight"])
    optimizer = UncompiledFusedAdam(groups_of(model)) if "fused" in export.name else make_optimizer(export.name, model)
    engine = start(model, optimizer, zero(stage) | UNIVERSAL | (BF16 if "bf16" in export.name else {}))
    _, client_state = engine.load_checkpoint(export, load_lr_scheduler_states="weights" not in export.name)
    found = {"step": engine.global_steps, "samples": engine.global_samples, "epoch": client_state.get("epoch")}
    found["order"] = client_state["order"].tolist() if "order" in client_state else None
    found["losses"] = train(engine, range(SAVED_STEP, LAST_STEP))
    engine.destroy()
    return found


def under_fsdp(export):
    model = Model(seed=1)
    fully_shard(model.up)
    fully_shard(model)
    optimizer = make_optimizer(export.name, model)
    scheduler = make_scheduler(optimizer)
    if "app" in export.name:
        dcp.load({"app": AppState(model, optimizer), "scheduler": scheduler}, checkpoint_id=export)
    else:
        dcp_load(export, {"model": model, "optimizer": optimizer, "scheduler": scheduler})
    ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size())
    return [update(model(batch(step, *ranks)), optimizer, scheduler) for step in range(SAVED_STEP, LAST_STEP)]


def main():
    root = Path(sys.argv[1])
    join(root)
    results = {export.name: under_fsdp(export) for export in sorted((root / "dcp").iterdir())}
    for name, stage in json.loads(sys.argv[2]):
        results[f"{name} {stage}"] = in_deepspeed(root / "deepspeed" / name, stage)
    if torch.distributed.get_rank() == 0:
        (root / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
