"""Saves that begin while Python exits, when thread pools take no work and Python 3.12 starts no thread."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hyperpar as hp
from tests.support.s3 import s3_server, s3_url
from tests.support.snippets import ROOT

__all__ = ["s3_server", "s3_url"]

SIZE = 8 << 20  # 64 MiB, which is large enough to be spread over threads

# hyperpar is imported only where a test says so, since a first import during the exit has troubles of its own.
PROGRAM = f"""
import atexit, sys, threading
import numpy as np

path = sys.argv[1]

def save():
    import hyperpar as hp

    state = {{"w": np.arange({SIZE})}}
    hp.save(path + "/plain", state)
    loaded = hp.load(path + "/plain", {{"w": np.zeros({SIZE}, int)}})
    hp.Checkpointer(path + "/run").save(7, loaded)
    hp.save_async(path + "/background", loaded)
    loaded["w"][:] = 0

def use_hyperpar():
    import hyperpar as hp

    hp.save_async(path + "/early", {{"epoch": 1}})

def after_main_thread(function):
    threading.Thread(target=lambda: (threading.main_thread().join(), function())).start()

def fill_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

def save_in_vain():
    import hyperpar as hp

    fill_disk()
    return hp.save_async(path + "/lost", {{"w": np.ones(4096)}})
"""

ENDINGS = {
    "first import in a handler": "atexit.register(save)",
    "first use in a handler": "import hyperpar; atexit.register(save)",
    "handler before first use": "atexit.register(save); use_hyperpar()",
    "handler after first use": "use_hyperpar(); atexit.register(save)",
    "first import in a thread": "after_main_thread(save)",
    "thread after first use": "use_hyperpar(); after_main_thread(save)",
}


def run(program, *arguments):
    command = [sys.executable, "-B", "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def check_saves(ending, path):
    done = run(PROGRAM + ENDINGS[ending], path)
    assert (done.returncode, done.stderr) == (0, "")
    for name in ("plain", "run", "background"):
        assert np.array_equal(hp.read(f"{path}/{name}")["w"], np.arange(SIZE))


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_kind_of_save_is_made(tmp_path, ending):
    check_saves(ending, tmp_path)


@pytest.mark.parametrize("ending", ["first import in a handler", "handler before first use"])
def test_every_kind_of_save_is_made_to_an_object_store(s3_url, ending):
    check_saves(ending, s3_url)


@pytest.mark.parametrize("ending", ["atexit.register(save_in_vain)", "after_main_thread(save_in_vain)"])
def test_a_failure_that_nobody_asks_about_sets_the_status(tmp_path, ending):
    done = run(PROGRAM + ending, tmp_path)
    assert (done.returncode, done.stderr.count("hyperpar: the background save")) == (1, 1), done.stderr


def test_a_failure_that_the_handler_deals_with_leaves_the_status_alone(tmp_path):
    ending = """
@atexit.register
def try_to_save():
    try:
        save_in_vain().result()
    except OSError:
        print("heard")
"""
    done = run(PROGRAM + ending, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "heard\n", "")


def test_a_lost_save_does_not_keep_an_earlier_handler_from_saving(tmp_path):
    done = run(PROGRAM + "atexit.register(use_hyperpar); save_in_vain()", tmp_path)
    assert done.returncode == 1, done.stderr
    assert hp.read(tmp_path / "early")["epoch"] == 1


def test_a_thread_that_outlives_the_main_one_hears_of_its_own_failure(tmp_path):
    ending = """
has_begun = threading.Event()

def train():
    saving = save_in_vain()
    has_begun.set()
    threading.main_thread().join()
    try:
        saving.result()
    except OSError:
        print("heard")

threading.Thread(target=train).start()
has_begun.wait()
"""
    done = run(PROGRAM + ending, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "heard\n", "")


JOB = """
import resource, sys, threading, numpy as np, hyperpar as hp
from tests.support.shards import rows
from tests.support.world import start_world

def job(rank):
    def save():
        threading.main_thread().join()
        if str(rank) == sys.argv[2]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        hp.save_async(sys.argv[1], {"w": rows(np.arange(9000), rank, 3)})

    threading.Thread(target=save).start()

processes, outcomes = start_world(3, job)
print([process.join() or process.exitcode for process in processes])
"""


@pytest.mark.parametrize("failing", [None, 2])
def test_ranks_that_multiprocessing_started_save_together(tmp_path, failing):
    done = run(JOB, tmp_path, failing)
    assert done.stdout.strip() == str([int(failing is not None)] * 3), done.stderr
    if failing is None:
        assert np.array_equal(hp.read(tmp_path)["w"], np.arange(9000))
    else:
        assert not tmp_path.exists() or not os.listdir(tmp_path)
