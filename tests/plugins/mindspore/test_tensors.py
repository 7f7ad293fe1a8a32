import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.common.initializer import initializer

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.layout import Box
from hyperpar_mindspore import memory, tensors

PLATFORM = hp.get_platform("mindspore")
MISSING = {"float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"} | {
    name for name, info in dtypes.DTYPES.items() if info.feature and name != "qint4x2"
}
ROWS = np.arange(12, dtype="f4").reshape(3, 4)


def filler(values):
    def fill(box, out):
        dtypes.as_raw(out)[...] = dtypes.as_raw(values)[box.slices()]

    return fill


def load_at_once(tensor, values):
    return PLATFORM.view_tensor(tensor).load(filler(values))


def fill_and_finish(started, values):
    parts, finish = started
    for box, array in parts:
        assert array.shape == box.size
        filler(values)(box, array)
    return finish()


def load_in_two_steps(tensor, values):
    view = PLATFORM.view_tensor(tensor)
    started = view.start_load()
    assert tuple(box for box, _ in started[0]) == view.boxes
    return fill_and_finish(started, values)


@pytest.fixture(params=[load_at_once, load_in_two_steps])
def load(request):
    return request.param


def read(tensor):
    view = PLATFORM.view_tensor(tensor)
    view.check_readable()
    return view.read(Box.whole(view.shape))


class Scale(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor(np.ones(3, "f4")))

    @ms.jit
    def construct(self, x):
        return x * self.weight


@pytest.mark.parametrize("dtype", sorted(set(dtypes.DTYPES) - MISSING))
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_every_dtype_keeps_its_bits(dtype, shape, load):
    size = int(np.prod(shape)) * dtypes.itemsize(dtype)
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, size, "u1")
    values = bits.view(dtypes.raw_dtype(dtype)).reshape(shape)
    for tensor in PLATFORM.new_tensor(shape, dtype), ms.Parameter(PLATFORM.new_tensor(shape, dtype)):
        view = PLATFORM.view_tensor(tensor)
        assert (view.shape, view.dtype, tensor.dtype) == (shape, dtype, memory.native_dtype(dtype))
        assert load(tensor, values) is tensor
        assert read(tensor).tobytes() == bits.tobytes()
        if size:
            as_integers = tensor.view(ms.uint8) if dtype.startswith("float8") else tensor
            assert as_integers.get_bytes() == bits.tobytes()


def test_dtypes_that_one_side_lacks_are_refused():
    with pytest.raises(hp.HyperparError, match="no dtype float8_e8m0fnu"):
        PLATFORM.new_tensor((1,), "float8_e8m0fnu")
    with pytest.raises(hp.HyperparError, match="not supported"):
        PLATFORM.view_tensor(ms.Tensor(np.array(["text"])))
    assert PLATFORM.view_tensor(ROWS) is None


def test_reads_are_views_that_outlive_the_tensor():
    tensor = ms.Tensor(ROWS)
    array = read(tensor)
    assert np.shares_memory(array, tensor.asnumpy())
    tensor.assign_value(ms.Tensor(-ROWS))
    del tensor
    others = [ms.Tensor(-ROWS) for _ in range(20)]
    assert not any(np.shares_memory(array, other.asnumpy()) for other in others)
    np.testing.assert_array_equal(array, ROWS)


def test_reads_wait_for_queued_operations():
    tensor = ms.Tensor(np.ones(1 << 22, "f4"))
    for expected in 2, 4, 8:
        tensor.copy_(tensor + tensor)
        assert (read(tensor) == expected).all()


def test_a_model_resumes_through_a_checkpoint(tmp_path):
    def network():
        return nn.SequentialCell([nn.Dense(4, 4), nn.BatchNorm1d(4)])

    saved, loaded, inputs = network(), network(), ms.Tensor(ROWS)
    saved.set_train()(inputs)
    hp.save(tmp_path / "checkpoint", {"model": saved})
    assert hp.load(tmp_path / "checkpoint", {"model": loaded})["model"] is loaded
    np.testing.assert_array_equal(loaded(inputs).asnumpy(), saved.set_train(False)(inputs).asnumpy())


def test_strided_and_offset_views_read_and_write_their_base(load):
    base = ms.Tensor(ROWS)
    part = ms.mint.narrow(base.transpose(1, 0), 0, 1, 2)
    np.testing.assert_array_equal(read(part), ROWS.T[1:3])
    load(part, -ROWS.T[1:3])
    np.testing.assert_array_equal(base.asnumpy(), ROWS * [1, -1, -1, 1])


def test_a_broadcast_tensor_gets_its_own_memory(load):
    base = ms.Tensor(ROWS[0])
    np.testing.assert_array_equal(load(base.broadcast_to((3, 4)), ROWS).asnumpy(), ROWS)
    np.testing.assert_array_equal(base.asnumpy(), ROWS[0])


@pytest.mark.parametrize("aliased", [False, True])
def test_operations_and_compiled_graphs_see_a_load_and_aliases_do_not(aliased, load):
    cell, ones = Scale(), ms.Tensor(np.ones(3, "f4"))
    if aliased:
        cell.weight.set_data(ones)
    address = cell.weight.data_ptr()
    assert cell(ones).asnumpy().tolist() == [1, 1, 1]
    load(cell.weight, np.array([2, 3, 4], "f4"))
    assert (cell.weight.data_ptr() != address) == aliased
    assert ones.asnumpy().tolist() == [1, 1, 1]
    assert (cell.weight * ones).asnumpy().tolist() == cell(ones).asnumpy().tolist() == [2, 3, 4]


def test_parameters_that_share_memory_load_different_values():
    first, second = ms.Parameter(ms.Tensor(ROWS)), ms.Parameter(ms.Tensor(ROWS))
    second.set_data(first)
    views = [PLATFORM.view_tensor(tensor) for tensor in (first, second, first)]
    assert views[0].identity == views[2].identity != views[1].identity
    views[0].load(filler(ROWS + 1))
    views[1].load(filler(ROWS + 2))
    np.testing.assert_array_equal([first.asnumpy(), second.asnumpy()], [ROWS + 1, ROWS + 2])


def test_started_loads_of_parameters_that_share_memory_stay_apart():
    first, second = ms.Parameter(ms.Tensor(ROWS)), ms.Parameter(ms.Tensor(ROWS))
    second.set_data(first)
    views = [PLATFORM.view_tensor(tensor) for tensor in (first, second)]
    started = [view.start_load() for view in views]
    for number, ([(_, array)], _) in enumerate(started):
        array[...] = ROWS + number + 1
    for _, finish in started:
        finish()
    np.testing.assert_array_equal([first.asnumpy(), second.asnumpy()], [ROWS + 1, ROWS + 2])


def test_memory_that_is_shared_after_one_load_is_noticed_by_the_next(load):
    parameter, source = ms.Parameter(ms.Tensor(ROWS)), ms.Tensor(ROWS)
    load(parameter, ROWS + 1)
    parameter.set_data(source)
    load(parameter, ROWS + 2)
    np.testing.assert_array_equal([parameter.asnumpy(), source.asnumpy()], [ROWS + 2, ROWS])


def test_lazy_parameters(load):
    with nn.no_init_parameters():
        saved, loaded = (ms.Parameter(initializer("ones", (3, 4))) for _ in range(2))
    PLATFORM.view_tensor(saved)
    assert saved.has_init
    assert (read(saved) == 1).all()
    load(loaded, ROWS)
    np.testing.assert_array_equal(loaded.init_data().asnumpy(), ROWS)


def test_a_meta_tensor_can_only_be_loaded(load):
    tensor = ms.mint.empty((3, 4), dtype=ms.float32, device="meta")
    with pytest.raises(hp.HyperparError, match="meta"):
        read(tensor)
    np.testing.assert_array_equal(load(tensor, ROWS).asnumpy(), ROWS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_accelerator_path_reads_parts_and_loads_in_slabs(dtype, monkeypatch):
    """CPU cannot copy into a part of a tensor, so only the slabs' boxes are checked, and then one whole copy."""
    values = np.arange(12, dtype=dtypes.raw_dtype(dtype)).reshape(3, 4)
    tensor = PLATFORM.new_tensor((3, 4), dtype)
    view = PLATFORM.view_tensor(tensor)
    view.on_host = False
    view.load(filler(values))
    np.testing.assert_array_equal(dtypes.as_raw(view.read(Box((1, 1), (2, 2)))), values[1:, 1:3])
    assert fill_and_finish(view.start_load(), values + 1) is tensor
    np.testing.assert_array_equal(dtypes.as_raw(read(tensor)), values + 1)
    copied = []
    monkeypatch.setattr(tensors, "_SLAB_BYTES", 8 * dtypes.itemsize(dtype))
    monkeypatch.setattr(memory, "copy_to_device", lambda *args: copied.append((args[2], args[3].tolist())))
    assert view.start_load() is None
    view.load(filler(values))
    assert copied == [(Box((0, 0), (2, 4)), values[:2].tolist()), (Box((2, 0), (1, 4)), values[2:].tolist())]
