"""Plugins installed by pip from their own distributions, and what importing hyperpar costs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hyperpar.testing import run_ranks

TOY = Path(__file__).parents[2] / "examples" / "plugin"
BROKEN = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "hyperpar-broken"
version = "1.0"

[project.entry-points.hyperpar]
broken = "hyperpar_broken"

[tool.hatch.build.targets.wheel]
only-include = ["hyperpar_broken.py"]
"""


def python(*arguments, env=None):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | (env or {}), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """The environment variables under which the toy plugin and a broken one are installed."""
    broken, target = tmp_path_factory.mktemp("broken"), tmp_path_factory.mktemp("site")
    (broken / "pyproject.toml").write_text(BROKEN)
    (broken / "hyperpar_broken.py").write_text("raise RuntimeError('needs a licence server')")
    python("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", target, TOY, broken)
    return {"PYTHONPATH": str(target)}


def test_an_outside_plugin_conforms_beside_a_broken_one(outside, tmp_path):
    env = outside | {"TOY_FOLDER": str(tmp_path)}
    result = python("-m", "hyperpar.testing", "toy", "--world-size", "4", env=env)
    assert result.stdout == "platform 'toy' conforms with a world size of 4\n"
    assert "plugin 'broken' is broken" in result.stderr
    assert "needs a licence server" in result.stderr


def test_an_outside_plugin_is_chosen_for_its_own_model(outside, tmp_path):
    script = """
import sys, numpy as np, toyframe, hyperpar as hp
from hyperpar.testing import check_platform
tied = toyframe.Tensor(np.arange(4.0))
model = toyframe.Model({"embedding": tied, "head": tied})
platform = hp.get_platform(model)
check_platform(platform, sys.argv[1], model=model)
print(platform.name, platform.get_rank(), *dict(platform.named_parameters(model)))
"""
    command = [sys.executable, "-c", script, tmp_path / "checkpoints"]
    outputs = run_ranks(command, 2, env=outside | {"TOY_FOLDER": str(tmp_path)})
    assert outputs == ["toy 0 embedding\n", "toy 1 embedding\n"]


def test_doctor_lists_both(outside):
    report = python("-c", "from hyperpar.cli import main; main()", "doctor", env=outside | {"COLUMNS": "200"}).stdout
    assert "toy" in report
    assert "needs a licence server" in report


def test_imports_pull_in_no_framework(tmp_path):
    # Stand-ins make even a guarded import visible where the frameworks are not installed.
    frameworks = {"torch", "jax", "jaxlib", "flax", "mindspore", "transformers"}
    for name in frameworks:
        (tmp_path / f"{name}.py").touch()
    script = """
import sys, hyperpar
print(*sys.modules)
import hyperpar.cli, hyperpar.testing, hyperpar_jax, hyperpar_mindspore, hyperpar_torch, hyperpar_transformers.provider
from hyperpar.platform.registry import backends
print(*backends())
print(*sys.modules)
"""
    output = python("-c", script, env={"PYTHONPATH": str(tmp_path)}).stdout
    at_import, backends, at_end = (set(line.split()) for line in output.splitlines())
    assert not at_import & {"ml_dtypes", "fsspec", "rich", "click", "hyperpar_torch"}
    assert backends >= {"numpy", "torch", "jax", "mindspore"}
    assert not at_end & frameworks
