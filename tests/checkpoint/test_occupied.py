"""A save never hides what its directory already holds, and never minds files that are no checkpoint."""

import shutil

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import AlreadyExistsError
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.pytorch.pickling import torch_save
from tests.support.world import errors_on

OLD = {"a": np.arange(300, dtype="float32"), "b": np.ones(300, "float32")}
NEW = {"w": np.zeros(2)}


def export(folder, to, name="", **options):
    hp.save(folder.with_name("source"), OLD)
    hp.convert(folder.with_name("source"), folder / name, to=to, **options)


def pickle_into(path):
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        torch_save({"seed": 1}, file)


def run_without_pointer(folder):
    hp.save(folder / "step_000000010", OLD)


def damaged_dcp(folder):
    export(folder, "dcp")
    (folder / ".metadata").unlink()


def hf_and_an_unfinished_save(folder):
    export(folder, "hf")
    for file in folder.with_name("source").glob("data-*"):
        shutil.copy(file, folder)


def orbax(folder, name=""):
    pytest.importorskip("tensorstore")
    export(folder, "orbax", name)


OCCUPANTS = {
    "hf": lambda folder: export(folder, "hf"),
    "hf in shards": lambda folder: export(folder, "hf", shard_bytes=1300),
    "hf and an unfinished save": hf_and_an_unfinished_save,
    "pytorch_model.bin": lambda folder: pickle_into(folder / "pytorch_model.bin"),
    "model_10.pt": lambda folder: pickle_into(folder / "model_10.pt"),
    "dcp": lambda folder: export(folder, "dcp"),
    "damaged dcp": damaged_dcp,
    "orbax": orbax,
    "orbax run": lambda folder: orbax(folder, "100"),
    "mindspore": lambda folder: export(folder, "mindspore", "net-1_4.ckpt"),
    "run without pointer": run_without_pointer,
    "run record": lambda folder: (folder / "hyperpar-run").mkdir(parents=True),
}


@pytest.mark.parametrize("occupant", OCCUPANTS)
def test_a_save_that_would_hide_something_is_refused(tmp_path, occupant):
    folder = tmp_path / "folder"
    OCCUPANTS[occupant](folder)
    before = sorted(folder.rglob("*"))
    for save in (hp.save, hp.save_async):
        for overwrite in (False, True):
            with pytest.raises(AlreadyExistsError, match="would hide"):
                save(folder, NEW, overwrite=overwrite)
    hp.save(tmp_path / "new", NEW)
    with pytest.raises(AlreadyExistsError):
        hp.convert(tmp_path / "new", folder)
    assert sorted(folder.rglob("*")) == before

    hp.save(folder / "within", NEW)
    assert list(hp.read(folder / "within")) == ["w"]


def test_every_rank_hears_of_the_refusal(tmp_path):
    export(tmp_path / "folder", "hf")
    messages = errors_on(2, lambda rank: hp.save(tmp_path / "folder", NEW))
    assert all("model.safetensors, which this save would hide" in message for message in messages)
    assert sorted(hp.read(tmp_path / "folder")) == ["a", "b"]


def test_unrelated_files_are_no_obstacle(tmp_path):
    hp.save(tmp_path, OLD)
    (tmp_path / MANIFEST_NAME).unlink()  # as after a crash
    for name in ("train.log", "config.json", "tokens.bin", "model.bin", "notes.ckpt", "rank0.layout"):
        (tmp_path / name).write_text("{}")
    for name in ("rng.pt", "training_args.bin", "model_args.pt"):
        pickle_into(tmp_path / name)
    for name in ("100", "step_000000005", "old.ckpt"):
        (tmp_path / name).mkdir()
    hp.save(tmp_path / "best", OLD)
    hp.save(tmp_path, NEW)
    assert list(hp.read(tmp_path)) == ["w"]


def test_a_checkpoint_with_an_export_beside_it_can_still_be_replaced(tmp_path):
    export(tmp_path / "exported", "hf")
    shutil.copy(tmp_path / "exported" / "model.safetensors", tmp_path / "source")
    hp.save(tmp_path / "source", NEW, overwrite=True)
    assert list(hp.read(tmp_path / "source")) == ["w"]


PLUGIN = """
import hyperpar.hooks
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.api import Format

def open_scroll(storage, file):
    if storage.size("scroll.txt") is not None:
        raise UnsupportedFormatError("this scroll is too old")

@hyperpar.hooks.hookimpl
def hyperpar_formats():
    return [Format("scroll", open_scroll)]
"""


def test_a_plugins_checkpoint_is_not_hidden(tmp_path, install_plugin):
    install_plugin("scroll", PLUGIN)
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "scroll.txt").touch()
    with pytest.raises(AlreadyExistsError, match="a checkpoint in the format 'scroll'"):
        hp.save(folder, NEW)
