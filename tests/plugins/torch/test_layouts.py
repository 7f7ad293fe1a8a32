import os
import sys
from pathlib import Path

from hyperpar.testing import run_ranks

JOB = Path(__file__).with_name("job_layouts.py")
ON_FOUR = [
    "conformance",
    "groups",
    "random_placements",
    "known_boxes",
    "partial",
    "ties_with_empty_shards",
    "ranks_outside_the_mesh",
    "strategies",
    "save_awkward_shapes",
]
ON_THREE = ["load_awkward_shapes", "load_fsdp_over_tp"]


def test_four_ranks_then_three(tmp_path):
    for world_size, checks in (4, ON_FOUR), (3, ON_THREE):
        outputs = run_ranks([sys.executable, JOB, tmp_path, *checks], world_size, timeout=240)
        assert [output.split() for output in outputs] == [checks] * world_size


def test_the_planners_bytes_of_state_are_those_of_a_real_run():
    outputs = run_ranks([sys.executable, Path(__file__).with_name("job_state_bytes.py")], 4, timeout=240)
    assert all(output.split()[-1] == "exact" for output in outputs)


def test_groups_and_meshes_need_only_their_members(tmp_path):
    command = [sys.executable, "-m", "tests.plugins.torch.job_groups", tmp_path]
    search_path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    outputs = run_ranks(command, 4, timeout=240, env={"PYTHONPATH": search_path})
    assert [output.split() for output in outputs] == [["passed"]] * 4
