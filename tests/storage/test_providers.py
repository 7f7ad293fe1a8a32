"""Storages that plugins add, starting with the plugin guide's example."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import InvalidValueError, StorageError
from hyperpar.storage import StorageProvider, open_storage
from tests.support.shards import random_array, rows, same_bits
from tests.support.world import run_world

PLUGIN = """
from hyperpar.hooks import hookimpl
from hyperpar.storage import StorageProvider, open_storage

def open_marked(url):
    storage = open_storage("memory://marked")
    storage.location = "{name} opened " + url
    return storage

def open_as_local(url):
    storage = open_storage("memory://marked")
    storage.remote = False
    return storage

@hookimpl({options})
def hyperpar_storages():
    return [StorageProvider({schemes!r}, {opener})]
"""


def plugin(name, schemes, options="", opener="open_marked"):
    return name, PLUGIN.format(name=name, schemes=schemes, options=options, opener=opener)


def test_ranks_save_and_reshard_through_the_example(vault_url):
    array = random_array(np.random.default_rng(0), (700, 301), "float32")
    run_world(2, lambda rank: hp.save(vault_url, {"w": rows(array, rank, 2)}))

    def load(rank):
        state = hp.load(vault_url, {"w": rows(np.zeros_like(array), rank, 3, 1)})
        return same_bits(state["w"].local, rows(array, rank, 3, 1).local)

    assert run_world(3, load) == [True] * 3
    verify = subprocess.run([sys.executable, "-m", "hyperpar", "verify", vault_url], capture_output=True, timeout=60)
    assert (verify.returncode, verify.stderr) == (0, b"")


def test_a_checkpointer_prunes_and_resumes_through_the_example(vault_url):
    with hp.Checkpointer(vault_url, keep=2) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"w": np.full(3, step)})
    resumed = hp.Checkpointer(vault_url).resume({"w": np.zeros(3, int)})
    assert (resumed.step, resumed.state["w"].tolist()) == (3, [3, 3, 3])
    steps = [name for name in open_storage(vault_url).names() if name.startswith("step_")]
    assert steps == ["step_000000002", "step_000000003"]


def test_a_plugins_url_that_went_through_pathlib_is_refused(vault_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidValueError, match=rf"{vault_url} .* as a string"):
        hp.save(Path(vault_url), {"step": 1})
    assert not list(tmp_path.iterdir())


def test_a_plugin_takes_over_built_in_schemes(install):
    install(*plugin("mine", ["s3", "file"]))
    assert open_storage("s3://bucket/a").location == "mine opened s3://bucket/a"
    assert open_storage(Path("/data/a")).location == "mine opened /data/a"
    assert open_storage("file:///data/a").location == "mine opened /data/a"
    assert open_storage("memory://a").location == "memory://a"


def test_pluggys_order_decides_between_plugins(install):
    install(*plugin("last", ["shared", "rare"], "trylast=True"))
    install(*plugin("first", ["shared"], "tryfirst=True"))
    install(*plugin("ordinary", ["shared"]))
    assert open_storage("shared://a").location == "first opened shared://a"
    assert open_storage("rare://a").location == "last opened rare://a"


def test_a_star_takes_only_the_urls_that_nobody_names(install, tmp_path):
    install(*plugin("named", ["memory"], opener="lambda url: open_storage('/named')"))
    install(*plugin("star", ["*"], "tryfirst=True"))
    assert open_storage("other://a").location == "star opened other://a"
    assert open_storage("memory://a").location == "/named"
    assert open_storage(tmp_path).location == str(tmp_path)


def test_a_broken_plugin_leaves_the_other_storages_usable(install, tmp_path, caplog):
    install(*plugin("careless", "careless"))
    with caplog.at_level(logging.WARNING, "hyperpar"):
        assert open_storage(tmp_path).kind() == "directory"
    assert "expected schemes to be a list" in caplog.text
    with pytest.raises(InvalidValueError, match="no plugin serves it"):
        open_storage("careless://a")


@pytest.mark.parametrize(("opener", "fault"), [("str", "returned a str"), ("open_as_local", "remote = True")])
def test_an_unusable_storage_is_blamed_on_its_plugin(install, opener, fault):
    install(*plugin("faulty", ["faulty"], opener=opener))
    with pytest.raises(StorageError, match=f"the plugin 'faulty' .*{fault}"):
        open_storage("faulty://a")


@pytest.mark.parametrize("schemes", ["vault", [], ["vault://"], ["v"], [None]])
def test_schemes_that_no_url_could_have_are_refused(schemes):
    with pytest.raises(InvalidValueError, match=r"expected .*scheme"):
        StorageProvider(schemes, open_storage)


def test_a_local_path_does_not_import_fsspec(tmp_path):
    program = "import sys, hyperpar.storage as s; s.open_storage('.').names(); print('fsspec' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout == "False\n"
