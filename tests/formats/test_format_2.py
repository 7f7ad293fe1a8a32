"""Format 2 has room for what later releases will store, and records the structure of the state."""

import json
import os
import shutil
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.rules import Rename, Transpose
from hyperpar.errors import AlreadyExistsError, DamagedError, UnsupportedFormatError
from hyperpar.formats.native import reader as native_reader
from hyperpar.formats.native.manifest import MANIFEST_NAME, read_manifest
from hyperpar.formats.step_names import step_name
from hyperpar.metadata import Container
from hyperpar.platform.numpy_platform import ArrayView
from hyperpar.storage import open_storage
from tests.fixtures import version_1
from tests.support.shards import data_files, edit_manifest, flip_bit, rows
from tests.support.world import run_world

MATRIX = np.arange(48, dtype="float32").reshape(6, 8)


def manifest_of(path):
    return read_manifest(open_storage(path))


def body_of(path):
    return json.loads((path / MANIFEST_NAME).read_text())["body"]


def snapshot(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def save_in_rows(path, arrays, size):
    run_world(size, lambda rank: hp.save(path, {name: rows(array, rank, size) for name, array in arrays.items()}))


def assert_is_whole(path, arrays):
    """It verifies, and gives these arrays both whole and in columns."""
    assert list(open_checkpoint(path).find_damage()) == []
    assert {name: array.tolist() for name, array in hp.read(path).items()} == {
        name: array.tolist() for name, array in arrays.items()
    }

    def load_columns(rank):
        target = {name: rows(np.zeros_like(array), rank, 2, dim=1) for name, array in arrays.items()}
        for name, part in hp.load(path, target).items():
            assert np.array_equal(part.local, rows(arrays[name], rank, 2, dim=1).local)

    run_world(2, load_columns)


def stored_keys(path):
    """The first column of the index of the only data file."""
    (entry,) = manifest_of(path).body.files
    return set(np.fromfile(path / entry.name, "<u8", entry.tiles, offset=entry.index_offset).tolist())


def place_tiles(body, name, file_numbers):
    """Gives a tensor a tiling of its own, whose tiles are in these files."""
    dtype, number = body["tensors"][name]
    body["tilings"].append({**body["tilings"][number], "files": [[file, 1, 0] for file in file_numbers]})
    body["tensors"][name] = [dtype, len(body["tilings"]) - 1]


def borrow_files(body, path, lender, unused_bytes=0):
    """Adds another checkpoint's files to the end of the file table."""
    for entry in body_of(lender)["files"]:
        os.link(lender / entry["name"], path / entry["name"])
        body["files"].append({**entry, "unused_bytes": unused_bytes})


def test_a_tiles_key_survives_an_inserted_tensor(tmp_path):
    keys = {}
    for names in ("b", "d", "bd", "abcd"):
        hp.save(tmp_path / names, {name: MATRIX.copy() for name in names})
        keys[names] = stored_keys(tmp_path / names)
    assert keys["b"] != keys["d"]
    assert keys["b"] | keys["d"] == keys["bd"] < keys["abcd"]


def test_the_files_may_be_in_another_order_than_the_ranks(tmp_path):
    arrays = {"a": MATRIX, "b": -MATRIX}
    save_in_rows(tmp_path, arrays, 3)

    def rotate_files(body):
        body["files"].append(body["files"].pop(0))
        for name in arrays:
            place_tiles(body, name, [2, 0, 1])

    edit_manifest(tmp_path, rotate_files)
    assert [entry.rank for entry in manifest_of(tmp_path).body.files] == [1, 2, 0]
    assert_is_whole(tmp_path, arrays)


@pytest.mark.parametrize("unused", [{}, {"trained": MATRIX + 1}], ids=["more files than ranks", "a shared file"])
def test_a_step_may_take_tiles_from_an_earlier_steps_files(tmp_path, unused):
    earlier = tmp_path / "earlier"
    later = tmp_path / "later"
    save_in_rows(earlier, {**unused, "frozen": MATRIX}, 2)
    save_in_rows(later, {"inserted": MATRIX + 2, "trained": MATRIX + 3}, 2)

    def add_frozen(body):
        borrow_files(body, later, earlier, unused_bytes=len(unused) * MATRIX.nbytes // 2)
        body["tensors"]["frozen"] = body["tensors"]["trained"]
        place_tiles(body, "frozen", [2, 3])

    edit_manifest(later, add_frozen)
    shutil.rmtree(earlier)
    assert_is_whole(later, {"inserted": MATRIX + 2, "trained": MATRIX + 3, "frozen": MATRIX})

    borrowed = manifest_of(later).body.files[3]
    flip_bit(later / borrowed.name, borrowed.index_offset - 1)
    (damage,) = open_checkpoint(later).find_damage()
    assert "frozen" in damage


def test_unused_bytes_must_be_declared(tmp_path):
    hp.save(tmp_path, {"kept": MATRIX, "dropped": -MATRIX})
    edit_manifest(tmp_path, lambda body: body["tensors"].pop("dropped"))
    with pytest.raises(DamagedError, match="add up to 192 bytes, but its files hold 384"):
        hp.read(tmp_path)


def test_unknown_fields_are_ignored(tmp_path):
    save_in_rows(tmp_path, {"a": MATRIX}, 2)

    def add_fields(body):
        body["metric"] = {"loss": 0.5}
        body["files"][0]["first_step"] = 3

    edit_manifest(tmp_path, add_fields)
    assert_is_whole(tmp_path, {"a": MATRIX})


def require_a_feature(path):
    """What goes with the feature may be anything, even what would otherwise be damage."""
    edit_manifest(path, lambda body: body.update(requires=["compression"], tilings="elsewhere"))


def raise_the_version(path):
    (path / MANIFEST_NAME).write_text(json.dumps({"format": "hyperpar", "version": 3, "parts": []}))


@pytest.mark.parametrize(
    ("make_newer", "expected"), [(require_a_feature, "the feature 'compression'"), (raise_the_version, "version 3")]
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_newer_step_is_neither_passed_over_nor_overwritten(tmp_path, make_newer, expected, size):
    with hp.Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"a": MATRIX + step})
    make_newer(tmp_path / step_name(2))
    before = snapshot(tmp_path)

    def job(rank):
        state = {"a": np.zeros_like(MATRIX)}
        checkpoints = hp.Checkpointer(tmp_path, keep=1)
        for attempt in (checkpoints.resume, lambda state: hp.load(tmp_path, state), lambda state: hp.read(tmp_path)):
            with pytest.raises(UnsupportedFormatError, match=f"{expected}.*upgrade hyperpar"):
                attempt(state)
        assert not state["a"].any()
        for step in (1, 2):
            with pytest.raises(AlreadyExistsError):
                checkpoints.save(step, state, wait=True)

    run_world(size, job)
    assert snapshot(tmp_path) == before


class Pair(NamedTuple):
    second: np.ndarray
    first: np.ndarray


class Holder:
    def __init__(self, contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents = contents


def structured_state():
    layers = [MATRIX + 1, (MATRIX + 2, "relu")]
    model = OrderedDict(z=MATRIX + 3, layers=layers, pair=Pair(MATRIX + 4, MATRIX + 5), by_size={7: MATRIX + 6})
    return {"step": 3, "model": model, "average": Holder({"b": MATRIX + 7, "a": 1})}


MODEL_CONTAINERS = {
    "": [Container("dict", "collections.OrderedDict", ["z", "layers", "pair", "by_size"])],
    "layers": [Container("list", None, [0, 1])],
    "layers.1": [Container("tuple", None, [0, 1])],
    "pair": [Container("dict", f"{__name__}.Pair", ["second", "first"])],
    "by_size": [Container("dict", None, [7])],
}


def containers_under(path, prefix):
    containers = open_checkpoint(path).metadata.containers
    under = {name: found for name, found in containers.items() if f"{name}.".startswith(f"{prefix}.")}
    return {name.removeprefix(prefix).removeprefix("."): found for name, found in under.items()}


def test_containers_record_kinds_classes_and_key_order(tmp_path):
    hp.save(tmp_path, structured_state())
    containers = manifest_of(tmp_path).body.containers
    assert containers[""] == [Container("dict", None, ["step", "model", "average"])]
    assert containers["average"][0].type_name == f"{__name__}.Holder"
    assert containers["average"][-1].keys == ["b", "a"]
    assert containers_under(tmp_path, "model") == MODEL_CONTAINERS


def test_containers_join_the_keys_of_pipeline_stages(tmp_path):
    layers_by_stage = [("embedding", "9"), ("10", "11"), ("head",)]

    def job(rank):
        model = OrderedDict((name, {"w": MATRIX.copy(), "b": MATRIX[0].copy()}) for name in layers_by_stage[rank])
        hp.save(tmp_path, {"model": model})

    run_world(3, job)
    containers = containers_under(tmp_path, "model")
    assert containers.pop("") == [Container("dict", "collections.OrderedDict", ["embedding", "9", "10", "11", "head"])]
    assert list(containers.values()) == [[Container("dict", None, ["w", "b"])]] * 5


def test_containers_survive_convert_and_select(tmp_path):
    hp.save(tmp_path / "saved", structured_state())
    hp.convert(tmp_path / "saved", tmp_path / "copy")
    assert body_of(tmp_path / "copy")["containers"] == body_of(tmp_path / "saved")["containers"]
    hp.convert(tmp_path / "saved", tmp_path / "model", select="model")
    assert manifest_of(tmp_path / "model").body.containers == MODEL_CONTAINERS


def test_a_container_that_lost_a_leaf_is_not_recorded(tmp_path):
    hp.save(tmp_path / "saved", structured_state())
    hp.convert(tmp_path / "saved", tmp_path / "part", ignore=["model.layers.0"])
    assert set(containers_under(tmp_path / "part", "model")) == {"layers.1", "pair", "by_size"}


def test_containers_follow_the_rules_that_move_them_whole(tmp_path):
    hp.save(tmp_path, structured_state(), rules=[Transpose("model.z"), Rename("model", "net")])
    assert containers_under(tmp_path, "net") == MODEL_CONTAINERS
    assert containers_under(tmp_path, "model") == {}


def test_a_container_that_any_stages_rules_take_apart_is_not_recorded(tmp_path):
    def job(rank):
        hp.save(tmp_path, {"layers": [{"w": MATRIX}]}, rules=[Rename("layers.0", f"layers.{rank}")])

    run_world(2, job)
    layer = [Container("dict", None, ["w"])]
    assert manifest_of(tmp_path).body.containers == {"layers.0": layer, "layers.1": layer}


@pytest.mark.parametrize("rules", [[], [Rename("w", "weight")], [Rename("data", "mixture")]])
@pytest.mark.parametrize("target", [{}, {"books": None}, {"books": np.zeros(2, int), "code": 0, "web": None}])
@pytest.mark.parametrize("holder", [Holder, hp.PerRank])
def test_keys_come_back_in_the_saved_order(tmp_path, holder, target, rules):
    mixture = {"web": np.arange(3), "code": None, "books": np.arange(2)}
    hp.save(tmp_path, {"data": holder({**mixture, "inner": dict(mixture)}), "w": MATRIX}, rules=rules)
    loaded = hp.load(tmp_path, {"data": holder(dict(target)), "w": MATRIX.copy()}, rules=rules)["data"]
    contents = loaded.contents if holder is Holder else loaded.value
    assert list(contents) == ["web", "code", "books", "inner"]
    assert list(contents["inner"]) == ["web", "code", "books"]
    assert contents["books"].tolist() == [0, 1]


def named_view(native_name):
    view = ArrayView(MATRIX.copy())
    view.native_name = native_name
    return view


def test_native_names_are_recorded_where_they_differ_and_follow_their_tensors(tmp_path):
    state = {"model": {"a": named_view("net.alpha"), "b": named_view("model.b"), "c": named_view("net.gamma")}}
    hp.save(tmp_path / "saved", state, rules=[Rename("model.c", "model.d")])
    assert body_of(tmp_path / "saved")["native_names"] == {"model.a": "net.alpha", "model.d": "net.gamma"}
    hp.convert(tmp_path / "saved", tmp_path / "model", select="model")
    assert body_of(tmp_path / "model")["native_names"] == {"a": "net.alpha", "d": "net.gamma"}


def test_a_run_of_format_1_resumes_and_continues_in_format_2(tmp_path):
    run = shutil.copytree(version_1.RUN, tmp_path / "run")
    first = version_1.STEP
    old_step = snapshot(run / step_name(first))

    def resume_and_save(rank, step):
        with hp.Checkpointer(run, keep=2) as checkpoints:
            resumed = checkpoints.resume(version_1.state(rank, 2, fresh=True))
            assert resumed.step == step
            assert np.array_equal(resumed.state["rows"].local, rows(version_1.MATRIX + step - first, rank, 2).local)
            assert resumed.state["cursor"].value["at"] == rank
            resumed.state["rows"].local[...] += 1
            checkpoints.save(step + 1, resumed.state)

    def versions():
        return [manifest_of(folder).version for folder in sorted(run.glob("step_*"))]

    run_world(2, lambda rank: resume_and_save(rank, first))
    assert versions() == [1, 2]
    assert snapshot(run / step_name(first)) == old_step
    run_world(2, lambda rank: resume_and_save(rank, first + 1))
    assert versions() == [2, 2]


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
@pytest.mark.parametrize("damaged", [0, 137, 299])
def test_a_flipped_bit_among_many_small_tensors_names_its_tensor(tmp_path, monkeypatch, dim, damaged):
    arrays = {f"layer_{number:03}": MATRIX + 100 * number for number in range(300)}
    save_in_rows(tmp_path, arrays, 2)
    batch_sizes = []
    read_batch = native_reader.read_small_tiles

    def read_and_note_batch(file, index, keys, *rest):
        batch_sizes.append(len(keys))
        return read_batch(file, index, keys, *rest)

    def load_last_rank():
        return hp.load(tmp_path, {name: rows(np.zeros_like(MATRIX), 1, 2, dim) for name in arrays})

    monkeypatch.setattr(native_reader, "read_small_tiles", read_and_note_batch)
    assert all(
        np.array_equal(part.local, rows(arrays[name], 1, 2, dim).local) for name, part in load_last_rank().items()
    )
    assert max(batch_sizes) > 100

    name = f"layer_{damaged:03}"
    file = data_files(tmp_path)[1]
    flip_bit(file, file.read_bytes().index(arrays[name][3:].tobytes()) + 20)
    with pytest.raises(DamagedError) as caught:
        load_last_rank()
    assert [other for other in arrays if other in str(caught.value)] == [name]
    (damage,) = open_checkpoint(tmp_path).find_damage()
    assert name in damage
