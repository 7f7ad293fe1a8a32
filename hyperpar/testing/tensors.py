"""Checks of how a platform makes, shows and fills its tensors."""

from math import prod
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import HyperparError
from hyperpar.layout import Box, Shape
from hyperpar.platform import Platform, TensorView
from hyperpar.testing.expect import expect_equal

_REQUIRED_DTYPES = ("float32", "int32")
_SHAPES: tuple[Shape, ...] = ((3, 5), (), (0, 4))


def check_tensors(platform: Platform) -> list[str]:
    """Returns the dtypes that the platform supports. It may refuse the others, but never change them."""
    for stranger in (None, 1.5, "text", {}, object()):
        expect_equal(f"view_tensor({stranger!r})", platform.view_tensor(stranger), None)
    expect_equal("expand() of an unknown object", platform.expand(object()), None)
    supported = [dtype for dtype in dtypes.DTYPES if dtype in _REQUIRED_DTYPES or _accepts(platform, dtype)]
    for dtype in supported:
        for shape in _SHAPES:
            values = random_values(shape, dtype)
            expect_values(platform, f"a {dtype} tensor of shape {list(shape)}", tensor_of(platform, values), values)
    values = random_values((3, 5), "float32")
    first, second = tensor_of(platform, values), tensor_of(platform, np.zeros_like(values))
    views = view_of(platform, first), view_of(platform, second)
    if views[0].identity is not None and views[0].identity == views[1].identity:
        raise AssertionError("two unrelated tensors have the same identity, so they would be stored as tied")
    part = Box((1, 2), (2, 2))
    views[0].prepare_read()
    expect_bits(f"read() of the box {part}", views[0].read(part), values[part.slices()])
    return supported


def check_parameters(platform: Platform, model: Any) -> None:
    parameters = list(platform.named_parameters(model))
    names = [name for name, _ in parameters]
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) != len(names):
        raise AssertionError(f"expected one or more distinct names, found {names}")
    # Two places that hold one immutable array are two parameters: an update parts them.
    mutable = [id(tensor) for _, tensor in parameters if not view_of(platform, tensor).immutable]
    if len(set(mutable)) != len(mutable):
        raise AssertionError(f"expected a tied parameter to appear once, found it repeated among {names}")
    expect_equal("the names on a second call", [name for name, _ in platform.named_parameters(model)], names)
    for name, tensor in parameters:
        view = view_of(platform, tensor)
        if not all(Box.whole(view.shape).contains(box) for box in view.boxes if box.volume):
            raise AssertionError(f"{name}: expected boxes within the shape {list(view.shape)}, found {view.boxes}")


def random_values(shape: Shape, dtype: str) -> Array:
    """The same on every rank. Random bits, since a detour through another dtype would keep small round numbers."""
    data = np.frombuffer(np.random.default_rng(0).bytes(prod(shape) * dtypes.itemsize(dtype)), np.uint8)
    return (data & (1 if dtype == "bool" else 0xFF)).view(dtypes.numpy_dtype(dtype)).reshape(shape)


def tensor_of(platform: Platform, values: Array) -> Any:
    dtype = dtypes.canonical(values.dtype)
    view = view_of(platform, platform.new_tensor(values.shape, dtype))
    expect_equal("the shape and dtype of new_tensor()", (view.shape, view.dtype), (values.shape, dtype))
    view.check_loadable()

    def fill(box: Box, out: Array) -> None:
        expect_equal("the shape and width given to fill()", (out.shape, out.itemsize), (box.size, values.itemsize))
        dtypes.as_raw(out)[...] = dtypes.as_raw(values)[box.slices()]

    return view.load(fill)


def view_of(platform: Platform, tensor: Any) -> TensorView:
    view = platform.view_tensor(tensor)
    if view is None:
        raise AssertionError(f"view_tensor() does not recognise the platform's own {type(tensor).__name__}")
    return view


def expect_values(platform: Platform, what: str, tensor: Any, values: Array) -> None:
    view = view_of(platform, tensor)
    expect_equal(f"{what}, shape and dtype", (view.shape, view.dtype), (values.shape, dtypes.canonical(values.dtype)))
    expect_equal(f"{what}, elements held", sum(box.volume for box in view.boxes), values.size)
    view.check_readable()
    view.prepare_read()
    for box in view.boxes:
        if box.volume:
            expect_bits(what, view.read(box), values[box.slices()])


def expect_bits(what: str, found: Array, expected: Array) -> None:
    expect_equal(f"{what}, shape", found.shape, expected.shape)
    expect_equal(f"{what}, bits", found.tobytes().hex(), expected.tobytes().hex())


def _accepts(platform: Platform, dtype: str) -> bool:
    try:
        view_of(platform, platform.new_tensor((2,), dtype)).check_loadable()
    except HyperparError:
        return False
    return True
