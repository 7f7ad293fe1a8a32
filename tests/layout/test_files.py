import json
import os
import resource
from pathlib import Path

import pytest

import hyperpar as hp
from hyperpar.layout import Box
from hyperpar.layout.files import MAX_FILE_BYTES, entry_boxes
from tests.support.world import errors_on

REAL_FILES = Path(__file__).parents[3] / "shared/data/layouts/hyper_parallel"
PLAIN = {"type": "float32", "full_shape": [8, 4]}
SHARDED = PLAIN | {
    "device_matrix": [2, 2],
    "tensor_map": [0, -1],
    "alias_name": ["dp", "tp"],
    "rank_list": [0, 1, 2, 3],
    "interleaved_parallel": False,
}


def rows(*ranges):
    return [{"offset": [start, 0], "size": [end - start, 4]} for start, end in ranges]


def save_ranks(directory, ranks, entry):
    for rank in ranks:
        hp.save_layout({rank: {"w": entry}}, directory / f"rank{rank}.layout")


@pytest.mark.parametrize(
    ("tensor_map", "starts", "length"), [([0, -1], [0, 4, 0, 4], 4), ([[0, 1], -1], [0, 4, 2, 6], 2)]
)
def test_axes_count_from_the_right(tensor_map, starts, length):
    entry = SHARDED | {"tensor_map": tensor_map}
    assert [entry_boxes(entry, rank) for rank in range(4)] == [(Box((start, 0), (length, 4)),) for start in starts]


def test_boxes_of_other_entries():
    assert entry_boxes(PLAIN, 3) == (Box((0, 0), (8, 4)),)
    assert entry_boxes(PLAIN | {"boxes": []}, 3) == ()
    assert entry_boxes(PLAIN | {"boxes": rows((0, 1), (5, 8))}, 3) == (Box((0, 0), (1, 4)), Box((5, 0), (3, 4)))
    with pytest.raises(ValueError, match="interleaved"):
        entry_boxes(SHARDED | {"interleaved_parallel": True}, 0)


@pytest.mark.skipif(not REAL_FILES.exists(), reason="hyper-parallel's sample files are not beside this checkout")
def test_files_written_by_hyper_parallel():
    assert hp.combine_layout(REAL_FILES) == {str(rank): {"null": SHARDED} for rank in range(4)}


def test_round_trip_in_utf8_with_new_folders(tmp_path):
    layout, path = {"0": {'权重"\n': SHARDED | {"note": [1]}, "b": PLAIN}, "1": {}}, tmp_path / "a/b/all.layout"
    hp.save_layout(layout, path)
    assert hp.load_layout(path) == layout
    assert "权重".encode() in path.read_bytes()


@pytest.mark.parametrize("spelling", ["torch.float32", "Float32"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_other_spellings_read_the_same(tmp_path, spelling, encoding):
    text = json.dumps({"0": {"w": SHARDED | {"type": spelling}}}, indent=1).replace("device_matrix", "mesh_shape")
    (tmp_path / "in").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert hp.load_layout(tmp_path / "in") == {"0": {"w": SHARDED}}
    hp.save_layout(json.loads(text), tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text()) == {"0": {"w": SHARDED}}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, "Expected `object`"),
        ({"type": "float32"}, "full_shape"),
        (PLAIN | {"type": "float33"}, "float33"),
        (PLAIN | {"full_shape": [8, -4]}, r"full_shape\[1\]"),
        (PLAIN | {"tensor_map": [0, -1]}, "needs device_matrix and rank_list"),
        (SHARDED | {"tensor_map": [0]}, "one item for each dim"),
        (SHARDED | {"tensor_map": [0, 0]}, "once"),
        (SHARDED | {"tensor_map": [2, -1]}, "0 to 1"),
        (SHARDED | {"rank_list": [0, 1]}, "2 ranks"),
        (SHARDED | {"alias_name": ["dp"]}, "alias_name"),
        (SHARDED | {"mesh_shape": [4, 1]}, "differ"),
        (SHARDED | {"boxes": rows((4, 8))}, r"gives \[0:4, 0:4\] but boxes has \[4:8, 0:4\]"),
        (PLAIN | {"boxes": rows((6, 9))}, "not within"),
        (PLAIN | {"boxes": rows((0, 3), (2, 4))}, "overlap"),
    ],
)
def test_a_bad_entry_is_neither_read_nor_written(tmp_path, entry, message):
    path, layout = tmp_path / "bad.layout", {"0": {"w": entry}}
    with pytest.raises(ValueError, match=message):
        hp.save_layout(layout, path)
    assert not path.exists()
    path.write_text(json.dumps(layout))
    with pytest.raises(hp.HyperparError, match=f"bad.layout: rank 0, parameter 'w': .*{message}"):
        hp.load_layout(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a valid"),
        (b'{"0": {"\xff": 1}}', "not a valid"),
        (b"[]", "found a list"),
        (b"{}", "no ranks"),
        (b'{"01": {}}', "expected a rank"),
        (b'{"0": []}', "must map"),
        (b'{"0": {"w": {}, "w": {}}}', "'w' appears twice"),
        pytest.param(b"[" * 1_000_000, "too deeply", id="deep"),
    ],
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(hp.HyperparError, match=message):
        hp.load_layout(tmp_path / "bad")


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="256 MiB"):
        hp.load_layout(tmp_path / "huge")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "rank0.layout"
    hp.save_layout({"0": {"old": PLAIN}}, path)

    def write_without_room(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
        hp.save_layout({"0": {"new": SHARDED}}, path)

    assert "cannot write" in errors_on(1, write_without_room)[0]
    assert hp.load_layout(path) == {"0": {"old": PLAIN}}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("read", [hp.load_layout, hp.combine_layout])
def test_a_missing_path(tmp_path, read):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read(tmp_path / "nowhere")


def test_combining_orders_ranks_by_number(tmp_path):
    save_ranks(tmp_path, range(11), PLAIN)
    (tmp_path / "notes.txt").write_text("not a layout")
    assert list(hp.combine_layout(tmp_path)) == [str(rank) for rank in range(11)]


@pytest.mark.parametrize(
    ("ranks", "entry", "message"),
    [
        ([], PLAIN, r"no \*.layout files"),
        ([0, 2], PLAIN, "missing rank 1 "),
        ([0, 1], SHARDED, "missing ranks 2-3 "),
        ([0, 1], PLAIN | {"world_size": 3}, "missing rank 2 "),
        ([999_999_999], PLAIN, "missing ranks 0-999 and more"),
    ],
)
def test_combining_needs_every_rank(tmp_path, ranks, entry, message):
    save_ranks(tmp_path, ranks, entry)
    with pytest.raises(ValueError, match=message):
        hp.combine_layout(tmp_path)


def test_combining_names_both_files_of_a_repeated_rank(tmp_path):
    save_ranks(tmp_path, [0], PLAIN)
    hp.save_layout({"0": {}}, tmp_path / "copy.layout")
    with pytest.raises(ValueError, match=r"rank 0 is in both .*copy.layout and .*rank0.layout"):
        hp.combine_layout(tmp_path)


def test_combining_notices_files_left_by_a_larger_job(tmp_path):
    save_ranks(tmp_path, range(4), PLAIN | {"world_size": 4})
    save_ranks(tmp_path, range(2), PLAIN | {"world_size": 2})
    with pytest.raises(ValueError, match="different world sizes"):
        hp.combine_layout(tmp_path)
