"""Checks of how a platform makes, shows and fills its tensors. Each raises `AssertionError` if it fails."""

from math import prod
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.errors import HyperparError
from hyperpar.layout import Box, Shape
from hyperpar.platform import Platform, TensorView
from hyperpar.platform.layouts import get_current_layout, get_global_layout
from hyperpar.testing.expect import expect_equal

_REQUIRED_DTYPES = ("float32", "int32")
_SHAPES: tuple[Shape, ...] = ((3, 5), (), (0, 4))
# A framework may drop the bits of a byte that such a dtype does not use.
_VALID_BITS = {"bool": 0x01, "int2": 0x03, "uint2": 0x03, "int4": 0x0F, "uint4": 0x0F, "float4_e2m1fn": 0x0F}


def check_tensors(platform: Platform) -> list[str]:
    """Checks the platform's tensors, and returns the dtypes that it supports. It may refuse one, but not change it."""
    _check_strangers_are_declined(platform)
    supported = [dtype for dtype in dtypes.DTYPES if dtype in _REQUIRED_DTYPES or _accepts(platform, dtype)]
    for dtype in supported:
        for shape in _SHAPES:
            values = random_values(shape, dtype)
            tensor = tensor_of(platform, values)
            expect_values(platform, f"a {dtype} tensor of shape {list(shape)}", tensor, values)
    _check_identities_differ(platform)
    _check_partial_read(platform)
    return supported


def check_parameters(platform: Platform, model: Any) -> None:
    """Checks that `named_parameters` gives each of the model's parameters once, under a steady name."""
    parameters = list(platform.named_parameters(model))
    names = [name for name, _ in parameters]
    are_names = all(isinstance(name, str) and name for name in names)
    if not names or not are_names or _has_repeats(names):
        raise AssertionError(f"expected one or more distinct names, found {names}")

    # Two places that hold one immutable array are two parameters, since an update gives each its own array.
    mutable_ids = [id(tensor) for _, tensor in parameters if not view_of(platform, tensor).immutable]
    if _has_repeats(mutable_ids):
        raise AssertionError(f"expected a tied parameter to appear once, found it repeated among {names}")

    names_again = [name for name, _ in platform.named_parameters(model)]
    expect_equal("the names on a second call", names_again, names)

    for name, tensor in parameters:
        view = view_of(platform, tensor)
        whole = Box.whole(view.shape)
        if not all(whole.contains(box) for box in view.boxes if box.volume):
            raise AssertionError(f"{name}: expected boxes within the shape {list(view.shape)}, found {view.boxes}")


def check_nested_tensors(platform: Platform) -> None:
    """Checks that a dict of tensors has the names and the layout that it has on every other platform. Collective."""
    values = {"head": random_values((3, 5), "float32"), "blocks.0.bias": random_values((4,), "int32")}
    head, bias = (tensor_of(platform, array) for array in values.values())
    model = {"head": head, "blocks": [{"bias": bias, "absent": None}], "depth": 1}
    expect_equal("get_current_layout()", get_current_layout(model), get_current_layout(values))
    expect_equal("get_global_layout()", get_global_layout(model), get_global_layout(values))
    try:
        parameters = list(platform.named_parameters(model))
    except (HyperparError, AttributeError, TypeError):
        return  # at first, a platform had to take only its own models
    expect_equal("the names of named_parameters()", [name for name, _ in parameters], list(values))
    for name, tensor in parameters:
        expect_values(platform, name, tensor, values[name])


def random_values(shape: Shape, dtype: str) -> Array:
    """Returns an array of random bits, the same on every rank.

    Small round numbers would not do, since they would survive a detour through another dtype.
    """
    byte_count = prod(shape) * dtypes.itemsize(dtype)
    random_bytes = np.frombuffer(np.random.default_rng(0).bytes(byte_count), np.uint8)
    valid_bits = _VALID_BITS.get(dtype, 0xFF)
    return (random_bytes & valid_bits).view(dtypes.numpy_dtype(dtype)).reshape(shape)


def tensor_of(platform: Platform, values: Array) -> Any:
    """Returns a new tensor of the platform's that holds `values`, made as a load would make it."""
    dtype = dtypes.canonical(values.dtype)
    view = view_of(platform, platform.new_tensor(values.shape, dtype))
    expect_equal("the shape and dtype of new_tensor()", (view.shape, view.dtype), (values.shape, dtype))
    view.check_loadable()

    def fill(box: Box, out: Array) -> None:
        expect_equal("the shape and width given to fill()", (out.shape, out.itemsize), (box.size, values.itemsize))
        dtypes.as_raw(out)[...] = dtypes.as_raw(values)[box.slices()]

    return view.load(fill)


def view_of(platform: Platform, tensor: Any) -> TensorView:
    """Returns the view of a tensor that the platform ought to recognise."""
    view = platform.view_tensor(tensor)
    if view is None:
        raise AssertionError(f"view_tensor() does not recognise the platform's own {type(tensor).__name__}")
    return view


def expect_values(platform: Platform, what: str, tensor: Any, values: Array) -> None:
    """Checks that this rank holds the whole of `tensor`, with the bits of `values`. `what` names it in a failure."""
    view = view_of(platform, tensor)
    dtype = dtypes.canonical(values.dtype)
    expect_equal(f"{what}, shape and dtype", (view.shape, view.dtype), (values.shape, dtype))
    elements_held = sum(box.volume for box in view.boxes)
    expect_equal(f"{what}, elements held", elements_held, values.size)
    view.check_readable()
    view.prepare_read()
    for box in view.boxes:
        if box.volume:
            expect_bits(what, view.read(box), values[box.slices()])


def expect_bits(what: str, found: Array, expected: Array) -> None:
    """Checks that two arrays have the same shape and bits, so that NaNs count too. `what` names them in a failure."""
    expect_equal(f"{what}, shape", found.shape, expected.shape)
    expect_equal(f"{what}, bits", found.tobytes().hex(), expected.tobytes().hex())


def _check_strangers_are_declined(platform: Platform) -> None:
    for stranger in (None, 1.5, "text", {}, object()):
        expect_equal(f"view_tensor({stranger!r})", platform.view_tensor(stranger), None)
    expect_equal("expand() of an unknown object", platform.expand(object()), None)


def _check_identities_differ(platform: Platform) -> None:
    values = random_values((3, 5), "float32")
    # Both tensors are kept alive, or the second could take over the first one's memory.
    first = tensor_of(platform, values)
    second = tensor_of(platform, np.zeros_like(values))
    first_view = view_of(platform, first)
    second_view = view_of(platform, second)
    if first_view.identity is not None and first_view.identity == second_view.identity:
        raise AssertionError("two unrelated tensors have the same identity, so they would be stored as tied")


def _check_partial_read(platform: Platform) -> None:
    values = random_values((3, 5), "float32")
    tensor = tensor_of(platform, values)
    view = view_of(platform, tensor)
    box = Box((1, 2), (2, 2))
    view.prepare_read()
    expect_bits(f"read() of the box {box}", view.read(box), values[box.slices()])


def _accepts(platform: Platform, dtype: str) -> bool:
    try:
        tensor = platform.new_tensor((2,), dtype)
        view_of(platform, tensor).check_loadable()
    except HyperparError:
        return False
    except Exception:
        # A plugin that is older than a dtype cannot be asked to refuse it politely.
        if dtypes.DTYPES[dtype].feature is None:
            raise
        return False
    return True


def _has_repeats(items: list[Any]) -> bool:
    return len(set(items)) != len(items)
