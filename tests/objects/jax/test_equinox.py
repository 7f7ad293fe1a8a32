"""Equinox modules: the arrays load, and the target keeps its functions."""

import os
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import hyperpar as hp
from hyperpar.testing import run_ranks
from tests.objects.jax.equinox_training import arrays_of, fresh, step


def bits(state):
    return [np.asarray(array).tobytes() for array in arrays_of(state)]


def load(path, target):
    reports = []
    return hp.load(path, target, on_report=reports.append), reports[0]


@pytest.mark.parametrize("abstract", [False, True])
def test_training_continues_exactly(tmp_path, abstract):
    trained = step(step(fresh(0)))
    hp.save(tmp_path, trained)
    assert "optimizer.exp_avg.mlp.layers.0.weight" in hp.read(tmp_path)
    loaded, report = load(tmp_path, eqx.filter_eval_shape(fresh, 1) if abstract else fresh(1))
    assert not report.notes
    assert {"model.mlp.activation", "model.tail.layers.0.fn", "model.activations.last.1"} <= set(report.kept)
    assert bits(step(loaded)) == bits(step(trained))


def test_the_target_keeps_its_own_functions(tmp_path):
    source = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    hp.save(tmp_path, source)
    loaded = hp.load(tmp_path, eqx.nn.MLP(2, 2, 4, 1, activation=jax.nn.silu, key=jax.random.key(1)))
    assert loaded.activation is jax.nn.silu
    assert bits(loaded) == bits(source)
    assert list(hp.get_current_layout(loaded)["0"]) == [f"layers.{n}.{x}" for n in (0, 1) for x in ("weight", "bias")]


def test_a_partitioned_model(tmp_path):
    def parts(state):
        arrays, rest = eqx.partition(state["model"], eqx.is_array)
        return state | {"model": arrays, "rest": rest}

    trained = step(fresh(0))
    hp.save(tmp_path, parts(trained))
    loaded = hp.load(tmp_path, parts(fresh(1)))
    loaded["model"] = eqx.combine(loaded["model"], loaded.pop("rest"))
    assert bits(step(loaded)) == bits(step(trained))


def test_shared_weights_and_jitted_modules(tmp_path):
    def build(seed):
        first, second = (eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed)))
        shared = eqx.nn.Shared((first, second), lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        return {"shared": shared, "jitted": eqx.filter_jit(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)))}

    source = build(0)
    hp.save(tmp_path, source)
    loaded, report = load(tmp_path, build(1))
    assert not report.notes
    assert bits(loaded["shared"]()) == bits(source["shared"]())
    assert bits(loaded["jitted"](np.ones(2, "f4"))) == bits(source["jitted"](np.ones(2, "f4")))


def test_a_per_rank_module(tmp_path):
    source = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    hp.save(tmp_path, {"own": hp.PerRank(source)})
    loaded = hp.load(tmp_path, {"own": hp.PerRank(eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(1)))})["own"].value
    assert bits(loaded(np.ones(2, "f4"))) == bits(source(np.ones(2, "f4")))


def test_a_sharded_model_loads_on_other_processes_and_devices(tmp_path):
    def run(action, processes, devices):
        search_path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
        environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": search_path}
        command = [sys.executable, "-m", "tests.objects.jax.equinox_training", action, tmp_path]
        return run_ranks(command, processes, env=environment, timeout=200)

    run("save", processes=2, devices=1)
    assert all("loaded gelu" in output for output in run("load", processes=3, devices=2))
