import sys
from pathlib import Path

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.plugins.torch import job_fsdp1 as job


def test_two_ranks_then_four_under_the_plain_models_names(tmp_path):
    for world_size, phase in (2, "save"), (4, "load"):
        outputs = run_ranks([sys.executable, Path(job.__file__), phase, tmp_path], world_size, timeout=280)
        assert [output.split()[-1] for output in outputs] == ["passed"] * world_size
    for variant in job.VARIANTS:
        stored = hp.read(tmp_path / variant)
        for name, parameter in job.Network(0).named_parameters():
            assert stored[f"model.{name}"].shape == parameter.shape
            assert stored[f"optimizer.exp_avg.{name}"].shape == parameter.shape
