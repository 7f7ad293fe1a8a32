"""All three frameworks in one process, where MindSpore has to live with NumPy 2."""

import sys

from hyperpar.testing import run_ranks

SCRIPT = """
import sys, jax, mindspore, torch
from hyperpar.testing import check_platform
for name in ("mindspore", "jax", "torch"):
    print(name, "bfloat16" in check_platform(name, f"{sys.argv[1]}/{name}"))
"""


def test_each_platform_conforms_beside_the_others(tmp_path):
    (output,) = run_ranks([sys.executable, "-c", SCRIPT, tmp_path], 1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert output.splitlines() == ["mindspore True", "jax True", "torch True"]
