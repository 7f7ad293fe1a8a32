"""Whole checkpoints on an object store."""

import subprocess
import sys

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main
from hyperpar.errors import AlreadyExistsError, DamagedError
from hyperpar.storage import open_storage
from tests.support.s3 import point_at
from tests.support.shards import random_array, rows, same_bits
from tests.support.world import run_world

SAVE_AT_EXIT = """
import sys, threading
import numpy as np
import hyperpar as hp
from hyperpar.storage import open_storage

def save():
    threading.main_thread().join()
    hp.save(storage, {"w": np.arange(3 << 20, dtype=np.int32)})

storage = open_storage(sys.argv[1])
storage.kind()
hp.init("numpy")
threading.Thread(target=save).start()
"""


def command(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_a_checkpointer_prunes_and_resumes(s3_url):
    with hp.Checkpointer(s3_url, keep=2) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, {"w": np.full(3, step)})
    resumed = hp.Checkpointer(s3_url).resume({"w": np.zeros(3, int)})
    assert (resumed.step, resumed.state["w"].tolist()) == (3, [3, 3, 3])
    assert hp.read(f"{s3_url}/step_000000002")["w"].tolist() == [2, 2, 2]
    with pytest.raises(hp.HyperparError, match="no checkpoint"):
        hp.read(f"{s3_url}/step_000000001")


def test_forked_ranks_save_and_reshard(s3_url):
    rng = np.random.default_rng(0)
    arrays = {f"t{n}": random_array(rng, (9, 7), dtype) for n, dtype in enumerate(["int8", "float64", "bfloat16"] * 3)}
    arrays["big"] = random_array(rng, (2500, 2001), "float32")
    inherited = open_storage(s3_url)
    assert inherited.names() == []
    run_world(2, lambda rank: hp.save(inherited, {name: rows(array, rank, 2) for name, array in arrays.items()}))

    def load(rank):
        state = hp.load(s3_url, {name: rows(np.zeros_like(array), rank, 3, 1) for name, array in arrays.items()})
        return all(same_bits(state[name].local, rows(array, rank, 3, 1).local) for name, array in arrays.items())

    assert run_world(3, load) == [True] * 3
    assert len(inherited.names()) == 3
    assert all(same_bits(array, arrays[name]) for name, array in hp.read(s3_url).items())


@pytest.mark.parametrize("fixture", ["memory_url", "s3_url"])
def test_overwriting_the_commands_and_damage(request, fixture, tmp_path):
    url, state = request.getfixturevalue(fixture), {"w": np.arange(1000.0), "none": np.zeros((0, 2)), "s": np.ones(())}
    hp.save(url, {"old": np.ones(3)})
    with pytest.raises(AlreadyExistsError):
        hp.save(url, state)
    hp.save(url, state, overwrite=True)
    hp.save(tmp_path, state)
    storage = open_storage(url)
    data_file, _manifest = storage.names()
    assert "float64" in command("inspect", url).output
    assert (command("verify", url).exit_code, command("diff", url, str(tmp_path)).exit_code) == (0, 0)
    assert command("verify", f"{url}/absent").exit_code == 2

    good = fsspec.open(storage.path(data_file)).open().read()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (len(good) // 2, len(good) - 1)]
    for data, fault in zip([*flipped, good[:-1], None], ["checksum", "index", "truncated", "missing"], strict=True):
        storage.delete([data_file]) if data is None else storage.publish(data_file, data)
        with pytest.raises(DamagedError, match=fault):
            hp.load(url, {name: np.zeros_like(array) for name, array in state.items()})
        verdict = command("verify", url)
        assert (verdict.exit_code, fault in verdict.output) == (1, True)


def test_a_save_finishes_while_the_interpreter_exits(s3_server, s3_url, monkeypatch):
    # A host name, because looking one up is what needs an executor.
    point_at(
        monkeypatch,
        s3_server.replace("127.0.0.1", "localhost"),
        config_kwargs={"connector_args": {"use_dns_cache": False}},
    )
    done = subprocess.run([sys.executable, "-c", SAVE_AT_EXIT, s3_url], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert hp.read(s3_url)["w"][-1] == (3 << 20) - 1
