"""One rank of a job that saves with hyper-parallel's own checkpointing: `job_hyper_parallel_save.py FOLDER`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

import hyperpar as hp
from tests.objects.torch.job_hyper_parallel import WHOLE, distribute

if __name__ == "__main__":
    hp.init("torch")
    newer = "hyper_parallel.core.distributed_checkpoint"
    api = import_module(f"{newer if find_spec(newer) else 'hyper_parallel.core.checkpoint'}.api")
    state = {"rows": distribute(WHOLE, 0), "columns": distribute(WHOLE, 1), "whole": torch.ones(3), "step": 7}
    api.save(state, checkpoint_id=Path(sys.argv[1], "together"))
    api.save(state, checkpoint_id=Path(sys.argv[1], "apart"), use_collectives=False)
