"""The example that carries one run, with its Adam state, through the three frameworks."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import hyperpar as hp

EXAMPLE = Path(__file__).parents[2] / "examples" / "carry" / "run.py"
STEPS = 5


def test_a_carried_run_follows_the_unbroken_one(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path, f"--steps={STEPS}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "carry.png").read_bytes().startswith(b"\x89PNG")
    unbroken, carried, reset = (hp.read(tmp_path / name) for name in ("unbroken", "carried", "reset"))
    assert len(carried["losses"]) == 3 * STEPS
    assert carried["data.position"] == unbroken["data.position"] > 0
    np.testing.assert_allclose(carried["losses"], unbroken["losses"], rtol=0, atol=1e-5)
    assert np.abs(np.subtract(reset["losses"], unbroken["losses"])).max() > 1e-3
    for name in (name for name in unbroken if name.startswith("model.")):
        np.testing.assert_allclose(carried[name], unbroken[name], rtol=0, atol=1e-4, err_msg=name)
