"""A conversion never replaces anything, and leaves nothing behind."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import AlreadyExistsError, StorageError

STOPS_ITSELF = """
import os, sys, hyperpar as hp
hp.convert("source", sys.argv[1], to="hf", on_progress=lambda done, total: os.kill(os.getpid(), int(sys.argv[2])))
"""


@pytest.fixture(autouse=True)
def _with_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hp.save("source", {"weight": np.ones(3)})


def convert_until(number, destination, **options):
    command = [sys.executable, "-c", STOPS_ITSELF, destination, str(int(number))]
    return subprocess.run(command, timeout=60, **options).returncode


@pytest.mark.parametrize(("to", "name"), [("mindspore", "out.ckpt"), ("hf", "out"), ("hyperpar", "out")])
def test_of_two_conversions_the_first_to_finish_is_kept(to, name):
    hp.save("rival", {"weight": np.zeros(3)})

    def overtake(done, total):
        if not os.path.exists(name):
            hp.convert("rival", name, to=to)

    with pytest.raises(AlreadyExistsError, match=f"{name} already exists"):
        hp.convert("source", name, to=to, on_progress=overtake)
    assert hp.read(name)["weight"].tolist() == [0, 0, 0]
    assert sorted(os.listdir()) == [name, "rival", "source"]


@pytest.mark.parametrize("to", ["hyperpar", "hf", "dcp"])
@pytest.mark.parametrize("spelling", ["shared", "link", "."])
def test_the_users_own_directory_stays(tmp_path, monkeypatch, to, spelling):
    os.mkdir("shared")
    os.chmod("shared", 0o2770)
    os.symlink("shared", "link")
    before = os.stat("shared")
    if spelling == ".":
        monkeypatch.chdir("shared")
    hp.convert(tmp_path / "source", spelling, to=to)
    after = os.stat(tmp_path / "shared")
    assert (after.st_ino, stat.S_IMODE(after.st_mode)) == (before.st_ino, 0o2770)
    assert (tmp_path / "link").is_symlink()
    assert hp.read(spelling)["weight"].tolist() == [1, 1, 1]
    assert not list(tmp_path.rglob("*.converting"))


def test_a_link_to_nothing_is_followed():
    os.symlink("elsewhere", "link")
    hp.convert("source", "link", to="hf")
    assert (os.path.islink("link"), os.listdir("elsewhere")) == (True, ["model.safetensors"])


def test_a_file_that_arrives_in_the_users_directory_is_kept(tmp_path):
    os.mkdir("out")
    with pytest.raises(AlreadyExistsError):
        hp.convert(
            "source", "out", to="hf", on_progress=lambda *_: (tmp_path / "out/model.safetensors").write_text("x")
        )
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"model.safetensors": "x"}


@pytest.mark.parametrize(("number", "destination"), [(signal.SIGHUP, "new/folders/out"), (signal.SIGTERM, "empty")])
def test_a_signal_leaves_nothing(number, destination):
    os.mkdir("empty")
    assert convert_until(number, destination) == 128 + number
    assert (sorted(os.listdir()), os.listdir("empty")) == (["empty", "source"], [])


def test_a_conversion_under_nohup_goes_on():
    assert convert_until(signal.SIGHUP, "out", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) == 0
    assert os.listdir("out") == ["model.safetensors"]


def test_what_a_kill_leaves_is_named_by_the_next_conversion(tmp_path):
    os.mkdir("empty")
    for destination in ("out", "empty"):
        assert convert_until(signal.SIGKILL, destination) == -signal.SIGKILL
    (left,) = tmp_path.glob(".out.*")
    assert str(left) in hp.convert("source", "out", to="hf").notes[-1]
    with pytest.raises(AlreadyExistsError, match=r"empty/\.converting .* remove that folder"):
        hp.convert("source", "empty", to="hf")


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_destination_beneath_a_file_is_refused(tmp_path, dry_run):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(StorageError, match="notes is a file"):
        hp.convert("source", "notes/exports/out", to="hf", dry_run=dry_run)
