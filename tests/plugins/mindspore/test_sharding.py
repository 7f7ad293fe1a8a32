"""MindSpore's own slicing function is the oracle. Its auto-parallel compiler does not run on CPU."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore.parallel import Layout
from mindspore.parallel._tensor import _load_tensor

import hyperpar as hp
from hyperpar.layout import Box
from hyperpar_mindspore.auto_parallel import placement_of as from_compiled
from hyperpar_mindspore.layouts import placement_of as from_layout
from hyperpar_mindspore.tensors import view_of

FULL = np.arange(32, dtype="f4").reshape(8, 4)


def square(**options):
    return Layout((2, 2), ("dp", "tp"), **options)


def rows(placement):
    return [(box.offset[0], box.end[0]) for box in placement.boxes]


@pytest.mark.parametrize("names", [("dp", "tp"), ("tp", "dp"), ("None", "tp"), ("dp", "None"), ("None", "None")])
@pytest.mark.parametrize("rank", range(4))
def test_boxes_match_mindspore_slices(names, rank):
    layout = square()(*names)
    tensor_map = layout.to_dict()["tensor_map"]
    expected = _load_tensor(ms.Tensor(FULL), (2, 2), tensor_map, rank_id=rank)
    entry = ([2, 2], list(tensor_map), list(expected.shape), 0, True, "", [], [])
    for placement, holder in (
        (from_layout(layout, expected.shape, rank), rank),
        (from_compiled(entry, expected.shape, rank, 4, None), rank),
        (from_compiled(entry, expected.shape, rank + 4, 8, None), rank + 4),
    ):
        assert placement.shape == FULL.shape
        assert placement.mesh.boxes(FULL.shape, holder) == placement.boxes
        np.testing.assert_array_equal(FULL[placement.boxes[0].slices()], expected)


def test_two_axes_on_one_dim_and_a_rank_list():
    layout = square(rank_list=[7, 6, 5, 4])(("tp", "dp"), "None")
    found = [rows(from_layout(layout, (2, 4), rank)) for rank in (7, 6, 5, 4, 0)]
    assert found == [[(0, 2)], [(4, 6)], [(2, 4)], [(6, 8)], []]


def test_any_object_with_to_dict():
    layout = SimpleNamespace(to_dict=lambda: {"mesh_shape": [2], "tensor_map": [0, -1]})
    assert rows(from_layout(layout, (4, 4), 1)) == [(4, 8)]


def test_an_interleaved_shard_holds_several_boxes():
    layout = Layout((2, 2), ("tp", "interleaved_parallel"))
    assert rows(from_layout(layout(("tp", "interleaved_parallel"), "None"), (4, 4), 1)) == [(4, 6), (6, 8)]
    assert rows(from_layout(layout("tp", "None"), (4, 4), 1)) == [(4, 8)]
    shard = ms.Parameter(ms.Tensor(np.zeros((4, 4), "f4")))
    shard.layout = layout(("interleaved_parallel", "tp"), "None")
    view = view_of(shard, lambda: 1)
    view.load(lambda box, out: np.copyto(out, FULL[box.slices()]))
    np.testing.assert_array_equal(shard.asnumpy(), FULL[[2, 3, 6, 7]])
    np.testing.assert_array_equal(view.read(Box((7, 1), (1, 2))), FULL[7:, 1:3])
    assert view.mesh_layout().boxes(view.shape, 1) == view.boxes


@pytest.mark.parametrize(
    ("layout", "rank", "message"),
    [
        (square(), 0, "called with axis names"),
        ("dp", 0, "cannot read"),
        (square()("dp"), 0, "names 1 dims"),
        (square()("dp", "tp"), 4, "rank_list"),
        (square(rank_list=[0, 0, 1, 1])("dp", "tp"), 0, "distinct"),
        (Layout((2, 2), ("a", "interleaved_parallel"), [3, 2, 1, 0])("a", "None"), 0, "cannot tell"),
        (Layout((2, 3), ("a", "interleaved_parallel"))("interleaved_parallel", "a"), 0, "3 interleaved chunks"),
    ],
)
def test_unclear_layouts_are_refused(layout, rank, message):
    with pytest.raises(hp.HyperparError, match=message):
        from_layout(layout, (4, 4), rank)


def test_an_optimizer_shard_group_splits_the_slice_by_rows():
    entry = ([2, 2], [0, -1], [2, 4], 0, True, "group", [8, 4], [])
    found = [from_compiled(entry, (2, 4), rank, 4, {"group": [rank % 2, rank % 2 + 2]}.get) for rank in range(4)]
    assert [rows(placement) for placement in found] == [[(0, 2)], [(4, 6)], [(2, 4)], [(6, 8)]]
    assert {(placement.shape, placement.mesh) for placement in found} == {((8, 4), None)}


def test_a_parameter_that_is_not_sliced_yet_is_whole():
    assert from_compiled(([2], [0, -1], [4, 4], 0, True, ""), (8, 4), 1, 2, None).boxes == (Box.whole((8, 4)),)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (([2], [0, -1], [4, 4], 0, False, ""), "unevenly"),
        (([2], [0, -1], [4, 4], 2, True, ""), "by field"),
        (([2, 2], [1, 0, -1], [4, 4], 0, True, ""), "reshaped"),
        (([3], [0, -1], [4, 4], 0, True, ""), "does not divide"),
        (([2], [0, -1], [3, 4], 0, True, ""), "make up"),
        (([2], [0, -1], [4, 4], 0, True, "", [9, 4]), "recorded full shape"),
        (([2, 2], [0, -1], [4, 4], 0, True, "group"), "copies of one slice"),
    ],
)
def test_unclear_compiled_layouts_are_refused(entry, message):
    with pytest.raises(hp.HyperparError, match=message):
        from_compiled(entry, (4, 4), 0, 4, {"group": [0, 1]}.get)


def test_a_layout_that_changes_is_read_again():
    fields = {"device_matrix": [2, 2], "tensor_map": [[1], -1], "rank_list": [0, 1, 2, 3]}
    layout = SimpleNamespace(to_dict=lambda: fields)
    assert rows(from_layout(layout, (4, 4), 1)) == [(0, 4)]
    fields["tensor_map"] = (0, -1)
    assert rows(from_layout(layout, (4, 4), 1)) == [(4, 8)]
    fields["rank_list"].reverse()
    assert rows(from_layout(layout, (4, 4), 1)) == [(0, 4)]


def test_start_load_offers_each_interleaved_chunk():
    shard = ms.Parameter(ms.Tensor(np.zeros((4, 4), "f4")))
    shard.layout = Layout((2, 2), ("tp", "interleaved_parallel"))(("interleaved_parallel", "tp"), "None")
    parts, finish = view_of(shard, lambda: 1).start_load()
    for box, array in parts:
        array[...] = FULL[box.slices()]
    assert finish() is shard
    np.testing.assert_array_equal(shard.asnumpy(), FULL[[2, 3, 6, 7]])
