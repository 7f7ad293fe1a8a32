"""Ranks that each read a part of what one CRC covers check it together."""

import zlib

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import DamagedError
from hyperpar.formats.mindspore.protobuf import CRC_BYTES, CRC_MARK, value_header
from hyperpar.storage import open_storage
from tests.support.world import run_world

TENSOR = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
ROWS_BY_RANK = {
    "disjoint": [(0, 400), (400, 800), (800, 1200)],
    "replicas": [(0, 600), (600, 1200), (0, 600), (600, 1200)],
    "a gap": [(0, 400), (410, 800), (800, 1200)],
    "overlapping": [(0, 700), (500, 1200)],
}


def save(path, flipped_row=None):
    """MindSpore's CRC covers a whole file."""
    header = value_header("w", TENSOR.shape, "Float32", TENSOR.nbytes)
    data = bytearray(header + TENSOR.tobytes())
    trailer = CRC_MARK + zlib.crc32(data).to_bytes(CRC_BYTES, "big")
    if flipped_row is not None:
        data[len(header) + flipped_row * TENSOR[0].nbytes] ^= 1
    (path / "net.ckpt").write_bytes(data + trailer)


def load_rows(directory, start, stop):
    """Returns the part of the file that this rank has read."""
    storage = open_storage(directory)
    rows = np.zeros_like(TENSOR[start:stop])
    hp.load(storage, {"w": hp.Sharded(rows, TENSOR.shape, (start, 0))})
    assert np.array_equal(rows, TENSOR[start:stop])
    return storage.traffic.totals().bytes_read / TENSOR.nbytes


@pytest.mark.parametrize("layout", ["disjoint", "replicas", "a gap"])
def test_each_rank_reads_little_more_than_its_part(layout, tmp_path):
    save(tmp_path)
    rows = ROWS_BY_RANK[layout]
    parts_read = run_world(len(rows), lambda rank: load_rows(tmp_path, *rows[rank]))
    assert parts_read == pytest.approx([(stop - start) / len(TENSOR) for start, stop in rows], abs=0.02)


@pytest.mark.parametrize("flipped_row", [0, 405, 600, 1199])
@pytest.mark.parametrize("layout", ROWS_BY_RANK)
def test_every_rank_hears_of_a_flipped_bit(layout, flipped_row, tmp_path):
    save(tmp_path, flipped_row)
    rows = ROWS_BY_RANK[layout]

    def load(rank):
        with pytest.raises(DamagedError, match="fail their CRC"):
            load_rows(tmp_path, *rows[rank])

    run_world(len(rows), load)
