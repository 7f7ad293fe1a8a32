"""JAX jobs survive faults, under a supervisor and in process."""

import sys

import pytest

from hyperpar.restart.supervisor.script_imports import framework_of
from hyperpar.testing import run_ranks
from tests.support.jobs import TRAINER, Node, check_survives_faults, check_weights, steps
from tests.support.replanned import check_replans


def test_faults_leave_the_weights_of_an_unbroken_run(tmp_path):
    check_survives_faults(tmp_path, "jax")


def test_in_process(tmp_path):
    command = [sys.executable, TRAINER, "jax", tmp_path, "12", "--in-process", "raise:2:4", "raise:0:9"]
    assert [output.split()[-1] for output in run_ranks(command, 3, timeout=200)] == ["0", "1", "2"]
    assert len({start for *_, start in steps(tmp_path)}) == 3
    check_weights(tmp_path, 12)


def test_a_job_replans_when_it_loses_a_worker(tmp_path):
    check_replans(tmp_path, "jax")


@pytest.mark.parametrize("between", ["", "import hyperpar; hyperpar.init('jax'); print('joined')"])
def test_a_variable_set_before_the_import_takes_effect(tmp_path, between):
    code = f"import os\nos.environ['JAX_ENABLE_X64'] = '1'\n{between}\n"
    code += "import sys, jax.numpy as jnp\nprint(jnp.ones(1).dtype)"
    (tmp_path / "script.py").write_text(code)
    with Node(tmp_path, tmp_path / "script.py") as node:
        console = node.ends_with(0).console
    assert "sets JAX_ENABLE_X64 before" in console
    assert "float64" in console
    assert console.count("joined") == bool(between)


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("import os, jax", "jax"),
        ("def f():\n    from jax import numpy", "jax"),
        ("from own import net", "jax"),
        ("", None),
    ],
)
def test_the_framework_is_found_without_running_the_script(tmp_path, monkeypatch, code, found):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/net.py").write_text("import jax\nraise SystemExit")
    (tmp_path / "train.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    assert framework_of("script", "train.py") == framework_of("module", "train") == found
