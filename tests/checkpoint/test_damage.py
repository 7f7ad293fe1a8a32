import json
import os

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.errors import DamagedError
from hyperpar.formats.native.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES
from tests.support.shards import data_files, edit_manifest, flip_bit, rows
from tests.support.world import errors_on, run_world

WEIGHT = np.arange(8, dtype=np.int16).reshape(4, 2)
EXPECTED = {"w": WEIGHT.tolist(), "step": 5}


@pytest.fixture
def saved(tmp_path):
    run_world(2, lambda rank: hp.save(tmp_path / "c", {"w": rows(WEIGHT, rank, 2), "step": 5}))
    return tmp_path / "c"


def outcome(path):
    """Whether the data can be had, and whether verification passes. Wrong data fails the test."""
    try:
        state = hp.load(path, {"w": np.zeros_like(WEIGHT), "step": 0})
    except hp.HyperparError:
        state = None
    assert state is None or state | {"w": state["w"].tolist()} == EXPECTED
    try:
        return state is not None, not list(open_checkpoint(path).find_damage())
    except hp.HyperparError:
        return state is not None, False


def test_every_flipped_bit_is_noticed(saved):
    assert outcome(saved) == (True, True)
    for file in (saved / MANIFEST_NAME, data_files(saved)[1]):
        with open(file, "r+b", buffering=0) as opened:
            for position, byte in enumerate(file.read_bytes()):
                for bit in range(8):
                    os.pwrite(opened.fileno(), bytes([byte ^ 1 << bit]), position)
                    assert not outcome(saved)[1], (file.name, position, bit)
                os.pwrite(opened.fileno(), bytes([byte]), position)


def test_every_truncation_is_refused(saved):
    for file in list(saved.iterdir()):
        whole = file.read_bytes()
        for size in reversed(range(len(whole))):
            os.truncate(file, size)
            assert outcome(saved) == (False, False), (file.name, size)
        file.write_bytes(whole)


def test_a_flipped_bit_names_the_tensor_and_file_on_every_rank(saved):
    file = data_files(saved)[1]
    flip_bit(file, file.read_bytes().index(WEIGHT[2:].tobytes()))
    for message in errors_on(2, lambda rank: hp.load(saved, {"w": rows(WEIGHT, rank, 2), "step": 0})):
        assert "tensor 'w' is damaged" in message
        assert file.name in message


def test_a_missing_file_is_found_before_anything_changes(saved):
    data_files(saved)[1].unlink()
    state = {"w": np.zeros_like(WEIGHT), "step": 0}
    with pytest.raises(DamagedError, match="is missing"):
        hp.load(saved, state)
    assert not state["w"].any()


def test_swapped_files_are_refused(saved):
    first, second = data_files(saved)
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert outcome(saved) == (False, False)


def test_a_newer_format_asks_for_an_upgrade(saved):
    (saved / MANIFEST_NAME).write_text(json.dumps({"format": "hyperpar", "version": 3, "anything": []}))
    with pytest.raises(hp.HyperparError, match=r"version 3.*upgrade hyperpar"):
        hp.read(saved)


@pytest.mark.parametrize("name", ["../{}", "{parent}/{}", "sub/../../{}", "..", "a\0b", "", "file:{}\n"])
def test_a_manifest_cannot_point_outside_its_directory(saved, name):
    moved = data_files(saved)[0].rename(saved.parent / "outside")
    edit_manifest(saved, lambda body: body["files"][0].update(name=name.format(moved.name, parent=saved.parent)))
    with pytest.raises(DamagedError, match="outside the checkpoint's directory"):
        hp.read(saved)


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        ({"grid": [[[1, 2]], [[2, 1]]]}, "a hole or an overlap"),
        ({"grid": None, "boxes": [[[0, 0], [3, 2]], [[2, 0], [2, 2]]]}, r"an overlap at \[2:3, 0:2\]"),
        ({"grid": None, "boxes": [[[0, 0], [1, 2]], [[2, 0], [2, 2]]]}, r"a hole at \[1:2, 0:2\]"),
        ({"files": [[1, 2, 1]]}, "beyond the 2 listed"),
        ({"grid": [[[1, 2**40]], [[2, 1]]]}, "the limit is"),
        ({"shape": [2**40, 2], "grid": [[[2**39, 2]], [[2, 1]]]}, "add up to"),
    ],
)
def test_an_inconsistent_manifest_is_refused(saved, tiling, message):
    edit_manifest(saved, lambda body: body["tilings"][0].update(tiling))
    with pytest.raises(DamagedError, match=message):
        hp.read(saved)


def test_limits_on_size_and_nesting(saved):
    edit_manifest(saved, lambda body: body["values"].update(step=json.loads("[" * 100 + "]" * 100)))
    with pytest.raises(DamagedError, match="nests"):
        hp.read(saved)
    (saved / MANIFEST_NAME).write_text('{"body":' + "[" * 1_000_000)
    with pytest.raises(DamagedError, match="nests"):
        hp.read(saved)
    os.truncate(saved / MANIFEST_NAME, MAX_MANIFEST_BYTES + 1)
    with pytest.raises(DamagedError, match="at most"):
        hp.read(saved)


def test_a_pipe_in_place_of_a_file_does_not_hang(saved):
    (saved / MANIFEST_NAME).unlink()
    os.mkfifo(saved / MANIFEST_NAME)
    with pytest.raises(DamagedError, match="regular file"):
        hp.read(saved)
