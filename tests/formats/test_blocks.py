"""Any region of a stored array reads as NumPy slices it, wherever the blocks' edges fall."""

import os
from itertools import pairwise, product

import numpy as np
import pytest
from xxhash import xxh3_128_digest

from hyperpar import workers
from hyperpar.errors import DamagedError
from hyperpar.formats import blocks
from hyperpar.formats.blocks import BlockChecksums, StoredArray
from hyperpar.layout import Box
from hyperpar.storage import open_storage


@pytest.fixture(autouse=True, params=["read", "mapped"])
def way_of_reading(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(blocks, "_MIN_MAPPED_BYTES", 0)
        monkeypatch.setattr(blocks, "_MAX_MAPPED_BYTES", 500)


def random_stored(generator, path):
    shape = (int(generator.integers(1, 60)), *generator.integers(1, 9, generator.integers(3)).tolist())
    array, block = generator.integers(2**32, size=shape, dtype="uint32"), 16 * int(generator.integers(1, 9))
    data = array.tobytes()
    path.write_bytes(b"pad" + data)
    digests = [xxh3_128_digest(data[at : at + block]) for at in range(0, len(data), block)]
    checksums = BlockChecksums(xxh3_128_digest, b"".join(digests))
    return array, StoredArray(open_storage(path.parent).open(path.name), 3, shape, len(data), block, checksums)


@pytest.mark.parametrize("threads", [1, 3])
def test_regions_match_slicing(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(workers, "thread_count", lambda: threads)
    generator = np.random.default_rng(threads)
    for number in range(300):
        array, stored = random_stored(generator, tmp_path / str(number))
        shape = array.shape
        offset = tuple(int(generator.integers(length)) for length in shape)
        size = tuple(int(generator.integers(1, length - at + 1)) for length, at in zip(shape, offset, strict=True))
        out = np.zeros(size, "uint32", order="CF"[number % 2])
        stored.read_into(Box(offset, size), out)
        np.testing.assert_array_equal(out, array[Box(offset, size).slices()])


@pytest.mark.parametrize("threads", [1, 3])
def test_regions_read_together_match_slicing(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(workers, "thread_count", lambda: threads)
    generator = np.random.default_rng(threads)
    for number in range(300):
        array, stored = random_stored(generator, tmp_path / str(number))
        edges = [sorted({0, length, *generator.integers(length, size=2).tolist()}) for length in array.shape]
        grid = [Box(*zip(*[(a, b - a) for a, b in cell], strict=True)) for cell in product(*map(pairwise, edges))]
        parts = [(box, np.zeros(box.size, "uint32")) for box in grid if generator.random() < 0.7]
        stored.read_together(parts)
        for box, out in parts:
            np.testing.assert_array_equal(out, array[box.slices()])


def test_a_changed_byte_in_any_wanted_element_is_noticed(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(300):
        path = tmp_path / str(number)
        array, stored = random_stored(generator, path)
        columns = Box.whole(array.shape).along(array.ndim - 1, array.shape[-1] // 2, 1)
        positions = np.arange(array.size).reshape(array.shape)[columns.slices()]
        data = bytearray(path.read_bytes())
        data[3 + 4 * int(generator.choice(positions.ravel()))] ^= 1
        path.write_bytes(data)
        with pytest.raises(DamagedError, match="fail their checksum"):
            stored.read_into(columns, np.zeros(columns.size, "uint32"))


def test_columns_of_a_file_that_was_cut_short_are_an_error(tmp_path):
    path = tmp_path / "array"
    path.write_bytes(bytes(1 << 16))
    stored = StoredArray(open_storage(tmp_path).open("array"), 0, (256, 64), 1 << 16, 1024, None)
    os.truncate(path, 5000)
    with pytest.raises(DamagedError, match="truncated"):
        stored.read_into(Box((0, 0), (256, 8)), np.zeros((256, 8), "uint32"))
