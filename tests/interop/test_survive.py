"""The example that closes the loop, on a small model."""

import subprocess
import sys

from transformers import AutoModelForCausalLM

import hyperpar as hp


def test_the_example_survives_and_exports(tmp_path, pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples" / "survive.py", tmp_path, "--small", "--steps", "6"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert "FSDP over 3 ranks" in result.stdout
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").lm_head.weight
    assert exported.tolist() == hp.read(tmp_path / "checkpoints")["model.lm_head.weight"].tolist()
