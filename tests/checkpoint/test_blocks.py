"""Any region of a stored array reads as NumPy slices it, wherever the blocks' edges fall."""

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from hyperpar.checkpoint import workers
from hyperpar.checkpoint.blocks import StoredArray
from hyperpar.checkpoint.storage import open_storage
from hyperpar.layout import Box


@pytest.mark.parametrize("threads", [1, 3])
def test_regions_match_slicing(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(workers, "thread_count", lambda: threads)
    generator = np.random.default_rng(threads)
    for number in range(300):
        shape = (int(generator.integers(1, 60)), *generator.integers(1, 9, generator.integers(3)).tolist())
        array, block = generator.integers(2**32, size=shape, dtype="uint32"), 16 * int(generator.integers(1, 9))
        data = array.tobytes()
        (tmp_path / str(number)).write_bytes(b"pad" + data)
        checksums = [xxh3_64_intdigest(data[at : at + block]) for at in range(0, len(data), block)]
        stored = StoredArray(open_storage(tmp_path).open(str(number)), 3, shape, len(data), block, checksums)
        offset = tuple(int(generator.integers(length)) for length in shape)
        size = tuple(int(generator.integers(1, length - at + 1)) for length, at in zip(shape, offset, strict=True))
        out = np.zeros(size, "uint32", order="CF"[number % 2])
        stored.read_into(Box(offset, size), out)
        np.testing.assert_array_equal(out, array[Box(offset, size).slices()])
