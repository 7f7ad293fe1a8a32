"""The demo, as a user who is offline gets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import hyperpar as hp

DEMO = Path(__file__).parents[2] / "examples" / "relay" / "run.py"


@pytest.mark.timeout(600)
def test_a_model_comes_back_unchanged(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, DEMO, "--keep", tmp_path / "kept"]
    result = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=590)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in ("a small local GPT-2", "could not be downloaded", "are bit-identical", "logits: match"):
        assert line in result.stdout
    for holding in ("rank 3 holds [16:32, 48:96]", "rank 1 holds [16:32, 0:96]", "rank 2 holds [22:32, 0:96]"):
        assert holding in result.stdout
    first, *others = (hp.read(tmp_path / "kept" / name) for name in ("1-torch", "2-jax", "3-mindspore"))
    for other in others:
        assert {name: other[name].tobytes() for name in other} == {name: first[name].tobytes() for name in first}
