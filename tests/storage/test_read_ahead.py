"""How many requests and bytes a read costs, and how much memory a transfer takes."""

import tracemalloc

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.formats.hashing import BLOCK_BYTES
from hyperpar.formats.reader import read_box
from hyperpar.layout import Box
from hyperpar.storage import open_storage, prefetch

MIB = 1 << 20


def cost(url, action):
    storage = open_storage(url)
    action(storage)
    return storage.traffic.totals()


def test_small_tensors_take_a_handful_of_requests(s3_url):
    state = {f"t{n}": np.full(100, n, np.int16 if n % 2 else np.int64) for n in range(5000)}
    hp.save(s3_url, state)
    loaded = {name: np.zeros_like(array) for name, array in state.items()}
    assert cost(s3_url, lambda storage: hp.load(storage, loaded)).requests <= 10
    assert all(np.array_equal(loaded[name], array) for name, array in state.items())
    assert cost(s3_url, lambda storage: list(open_checkpoint(storage).find_damage())).requests <= 10


def test_a_strided_read_skips_the_blocks_it_does_not_touch(memory_url):
    array = np.arange(4 * MIB, dtype=np.int32).reshape(4, MIB)
    hp.save(memory_url, {"w": array})
    columns = np.zeros((4, 10), np.int32)
    state = {"w": hp.Sharded(columns, global_shape=array.shape, offset=(0, 5))}
    assert cost(memory_url, lambda storage: hp.load(storage, state)).bytes_read // BLOCK_BYTES == 4
    assert np.array_equal(columns, array[:, 5:15])


def test_merging_wastes_a_bounded_amount(memory_url):
    state = {f"t{n}": np.full(100_000 if n % 2 else 8, n, np.uint8) for n in range(200)}
    hp.save(memory_url, state)
    small = {name: np.zeros_like(array) for name, array in state.items() if array.size == 8}
    traffic = cost(memory_url, lambda storage: hp.load(storage, small, strict=False))
    assert MIB < traffic.bytes_read < prefetch.GAP_BYTES_PER_BATCH + 20_000
    assert all(np.array_equal(array, state[name]) for name, array in small.items())


@pytest.mark.parametrize("seed", range(4))
def test_reads_are_right_whatever_was_announced(memory_url, monkeypatch, seed):
    monkeypatch.setattr(prefetch, "BATCH_BYTES", MIB)
    rng = np.random.default_rng(seed)
    shapes = [(3, 700, 501), (5, 3, 2), (2, 2, 400_000), (900, 600, 1), (1, 1, 1)]
    arrays = {f"t{n}": rng.integers(0, 1 << 30, shape, np.int32) for n, shape in enumerate(shapes)}
    hp.save(memory_url, arrays)
    reads = []
    for name in rng.choice(list(arrays), 30).tolist():
        offset = rng.integers(0, arrays[name].shape)
        size = rng.integers(1, arrays[name].shape - offset + 1)
        reads.append((name, Box(tuple(offset.tolist()), tuple(size.tolist()))))
    reader = open_checkpoint(memory_url)
    reader.prefetch(reads[:25])
    for at in rng.permutation(30) if seed % 2 else range(30):
        name, box = reads[at]
        assert np.array_equal(read_box(reader, name, box).view(np.int32), arrays[name][box.slices()])


def test_memory_is_bounded(s3_url):
    array = np.ones(200 * MIB, np.uint8)
    open_storage(s3_url).kind()
    tracemalloc.start()
    try:
        hp.save(s3_url, {"w": array})
        array[:] = 0
        traffic = cost(s3_url, lambda storage: hp.load(storage, {"w": array}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * MIB
    assert (array.min(), array.max(), traffic.bytes_read // MIB) == (1, 1, 200)
