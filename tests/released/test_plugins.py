"""Plugins that were written against the release keep working, unchanged."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hyperpar.testing import run_ranks

PLUGINS = Path(__file__).parents[1] / "fixtures" / "release_1" / "plugins"
LEDGER_PROGRAMS = Path(__file__).with_name("ledger_programs.py")
RELEASED_EXAMPLE = {
    "hyperpar_toy/__init__.py": "96442849bab6d5736e9a734d27226732ce96688c6cfea0f2f91d9825935278cc",
    "hyperpar_toy/platform.py": "2132a736d6e8d3206a4b66023fc24dc8dbdcc4b4576b39b8f6ef516928400746",
    "pyproject.toml": "e85c27d575ff6610d46abb960bf17e2df8a2efcf19f6efbe496c9ee7d20e5bde",
    "toyframe.py": "50691faf8fa85c6723d281e336a3b7408207102540750c11d705d2d99120a38f",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory that holds both plugins as an installer leaves them."""
    folder = tmp_path_factory.mktemp("site")
    for name in ("toy", "ledger"):
        shutil.copytree(PLUGINS / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("pyproject.toml"))
        metadata = folder / f"hyperpar_{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hyperpar-{name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[hyperpar]\n{name} = hyperpar_{name}\n")
    return folder


@pytest.fixture(autouse=True)
def _install_plugins(site, tmp_path, tmp_path_factory, monkeypatch):
    """Every process that a test starts finds the plugins, and works in an empty directory."""
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("TOY_FOLDER", str(tmp_path_factory.mktemp("messages")))
    monkeypatch.chdir(tmp_path)


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "is broken" not in result.stderr
    return result.stdout


def test_the_example_plugin_is_kept_byte_for_byte():
    found = {name: hashlib.sha256((PLUGINS / "toy" / name).read_bytes()).hexdigest() for name in RELEASED_EXAMPLE}
    assert found == RELEASED_EXAMPLE


@pytest.mark.parametrize("world_size", [1, 4])
def test_the_example_plugin_conforms(world_size):
    printed = python("-m", "hyperpar.testing", "toy", "--world-size", str(world_size), "--timeout", "100")
    assert printed == f"platform 'toy' conforms with a world size of {world_size}\n"


def test_the_example_plugin_conforms_with_a_model():
    program = """
import numpy as np, toyframe, hyperpar as hp
from hyperpar.testing import check_platform
tied = toyframe.Tensor(np.arange(4.0))
model = toyframe.Model({"embedding": tied, "head": tied})
platform = hp.get_platform(model)
check_platform(platform, "checkpoints", model=model)
print(platform.name, platform.get_rank())
"""
    assert run_ranks([sys.executable, "-c", program], 3) == ["toy 0\n", "toy 1\n", "toy 2\n"]


@pytest.mark.parametrize(
    "program",
    [
        "load",
        "start_a_run",
        "read",
        "load_with_rules",
        "convert_from",
        "convert_to",
        "inspect",
        "verify",
        "diff",
        "parse",
        "use_own_storage",
    ],
)
def test_the_ledger_plugin(program):
    python(LEDGER_PROGRAMS, program)


def test_two_ranks_load_their_parts_of_a_ledger():
    assert run_ranks([sys.executable, LEDGER_PROGRAMS, "load_on_two_ranks"], 2) == ["7\n", "800\n"]
