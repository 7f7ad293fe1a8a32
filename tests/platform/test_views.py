"""The views of NumPy arrays and of `Sharded`."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.numpy_platform import ArrayView

STORED = np.arange(24.0).reshape(4, 6)


def view_of(value):
    return Dispatcher().view_tensor(value)


def fill(box, out):
    out[...] = STORED[box.slices()]


def load_through_offer(value):
    view = view_of(value)
    parts, finish = view.start_load()
    assert tuple(box for box, _ in parts) == view.boxes
    for box, out in parts:
        fill(box, out)
    return finish()


def read_only():
    array = np.zeros((4, 6))
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("array", [np.zeros((4, 6)), np.zeros((6, 4)).T, np.zeros((4, 6)).view(np.recarray)])
def test_an_array_offers_its_own_memory(array):
    assert load_through_offer(array) is array
    np.testing.assert_array_equal(array, STORED)


def test_a_sharded_offers_each_shard_under_its_global_box():
    sharded = hp.Sharded([np.zeros((2, 3)), np.zeros((1, 6))], (4, 6), [(2, 3), (0, 0)])
    assert load_through_offer(sharded) is sharded
    np.testing.assert_array_equal(sharded.local[0], STORED[2:, 3:])
    np.testing.assert_array_equal(sharded.local[1], STORED[:1])


@pytest.mark.parametrize(
    "array",
    [read_only(), np.zeros((4, 6), ">f8"), np.lib.stride_tricks.as_strided(np.zeros(6), (4, 6), (0, 8))],
    ids=["read-only", "swapped", "broadcast"],
)
def test_memory_that_cannot_be_filled_directly_is_not_offered(array):
    assert view_of(array).start_load() is None
    assert view_of(hp.Sharded([np.zeros((1, 6)), array], (5, 6), [(4, 0), (0, 0)])).start_load() is None
    np.testing.assert_array_equal(view_of(array).load(fill), STORED)


def test_a_subclass_with_its_own_load_is_not_bypassed():
    class Copying(ArrayView):
        def load(self, fill):
            return super().load(fill).copy()

    assert Copying(np.zeros(2)).start_load() is None


def test_a_sharded_is_remade_around_a_shard_that_was_replaced():
    class Replacing(ArrayView):
        def start_load(self):
            fresh = np.empty(self.shape)
            return [(self.boxes[0], fresh)], lambda: fresh

    sharded = hp.Sharded(Replacing(np.zeros((2, 6))), (4, 6), (1, 0))
    loaded = load_through_offer(sharded)
    assert loaded is not sharded
    assert (loaded.global_shape, loaded.offset) == ((4, 6), (1, 0))
    np.testing.assert_array_equal(loaded.local, STORED[1:3])


def test_a_sharded_reads_whole_shards_and_parts_but_nothing_beyond():
    view = view_of(hp.Sharded([STORED[:1], STORED[2:]], (4, 6), [(0, 0), (2, 0)]))
    for box in (*view.boxes, Box((3, 1), (1, 2))):
        np.testing.assert_array_equal(view.read(box), STORED[box.slices()])
    with pytest.raises(InvalidValueError, match=r"\[1:2, 0:6\] is in none"):
        view.read(Box((1, 0), (1, 6)))
