"""Boxes and mesh notation against plain NumPy slicing."""

import random
from math import prod

import numpy as np
import pytest

from hyperpar.layout import Box, MeshLayout


def random_box(rng, shape):
    bounds = [sorted((rng.randint(0, length), rng.randint(0, length))) for length in shape]
    return Box(tuple(low for low, _ in bounds), tuple(high - low for low, high in bounds))


def test_boxes_select_intersect_and_split_like_numpy():
    rng, overlaps = random.Random(0), 0
    for _ in range(2000):
        shape = [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
        array = np.arange(prod(shape)).reshape(shape)
        first, second = random_box(rng, shape), random_box(rng, shape)
        held, other = array[first.slices()], array[second.slices()]
        assert (held.shape, held.size) == (first.size, first.volume)
        common, overlap = np.intersect1d(held, other).tolist(), first.intersect(second)
        assert (overlap is None) == (not common)
        if overlap is not None:
            overlaps += 1
            assert held[overlap.slices(within=first)].ravel().tolist() == common
            assert first.contains(second) == (len(common) == other.size)
        limit = rng.randint(1, 12)
        slabs = [array[slab.slices()].ravel() for slab in first.slabs(limit)]
        assert max(map(len, slabs)) <= limit
        assert np.concatenate(slabs).tolist() == held.ravel().tolist()
    assert overlaps > 500


def test_mesh_layouts_split_like_numpy():
    rng = random.Random(0)
    for _ in range(300):
        matrix = tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 3)))
        tensor_map = [[] for _ in range(rng.randint(1, 3))]
        for axis in rng.sample(range(len(matrix)), rng.randint(0, len(matrix))):
            rng.choice(tensor_map).append(axis)
        shape = tuple(rng.randint(1, 2) * prod(matrix[-1 - axis] for axis in axes) for axes in tensor_map)
        ranks = rng.sample(range(40), prod(matrix))
        layout = MeshLayout(matrix, tuple(map(tuple, tensor_map)), (), tuple(ranks))
        array = np.arange(prod(shape)).reshape(shape)
        for position, rank in np.ndenumerate(np.reshape(ranks, matrix)):
            expected = array
            for dim, axes in enumerate(tensor_map):
                for axis in axes:
                    expected = np.split(expected, matrix[-1 - axis], dim)[position[-1 - axis]]
            (box,) = layout.boxes(shape, rank)
            assert array[box.slices()].tolist() == expected.tolist()
        assert layout.boxes(shape, 40) == ()


def test_a_rank_with_several_devices_holds_each_box_once():
    assert MeshLayout((2, 2), ((0,),), (), (0, 0, 1, 1)).boxes((4,), 1) == (Box((0,), (2,)), Box((2,), (2,)))
    assert MeshLayout((2, 2), ((1,),), (), (0, 0, 1, 1)).boxes((4,), 1) == (Box((2,), (2,)),)


def test_an_uneven_split_is_refused():
    with pytest.raises(ValueError, match="does not split evenly"):
        MeshLayout((2,), ((0,),), (), (0, 1)).boxes((5,), 0)
