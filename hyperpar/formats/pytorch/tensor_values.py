"""The many ways in which PyTorch pickles a tensor, and which of them are no more than a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.inert import Call, Inert
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.formats.pytorch.numpy_values import PickledArray, pickled_array
from hyperpar.layout import Box

_WITH_FLAGS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
# Ascend's tensor is saved from a copy on the host. Its last argument is the format to give it on the device again.
ON_A_STORAGE = frozenset({*_WITH_FLAGS, "torch._utils._rebuild_tensor", "torch_npu.utils.storage._rebuild_npu_tensor"})
FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type", "torch._rebuild_from_type")
# The first argument of each of these is the tensor itself.
AROUND_A_TENSOR = frozenset(
    {
        "torch.Tensor",  # one with attributes, as `simplify` names it
        "torch.nn.parameter.Parameter",
        "torch.nn.parameter.Buffer",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_parameter_with_state",
    }
)


class StorageRecord(Inert):
    """One of a file's storages. It is inert where it was saved bare, with no tensor on it.

    Attributes:
        dtype: That of its elements, or None if hyperpar lacks it.
        locate: Gives its bytes, as a flat array.
    """

    __slots__ = ("dtype", "locate")

    def __init__(self, name: str, dtype: str | None, locate: Callable[[], FileArray]) -> None:
        super().__init__(name)
        self.dtype = dtype
        self.locate = locate


@dataclass(frozen=True, kw_only=True)
class _SignFlipped(FileArray):
    """A tensor that PyTorch conjugated or negated lazily, by setting a flag."""

    flips_real: bool
    flips_imaginary: bool

    def read_into(self, region: Box, out: Array) -> None:
        super().read_into(region, out)
        values = out.view(dtypes.numpy_dtype(self.dtype))
        if self.flips_real:
            np.negative(values, out=values)
        if self.flips_real != self.flips_imaginary:
            np.conjugate(values, out=values)


def simplify(call: Inert) -> None:
    """Names a subclass of tensor, or a tensor with attributes, by its class, with the tensor as its one argument."""
    if call.name in FROM_TYPE:
        function, tensor_class, arguments, call.state = call.arguments
        call.name = tensor_class.name
        call.arguments = (Call(function.name, arguments),)


def on_a_storage(call: Inert) -> Any:
    """The tensor of a call in `ON_A_STORAGE`, whose arguments are still as they were recorded."""
    storage, first, shape, strides = call.arguments[:4]
    if not isinstance(storage, StorageRecord):  # outside `torch.save`, a storage is a pickle within the pickle
        return NotImplemented
    dtype = storage.dtype
    flags = {}
    # The fifth and sixth arguments are `requires_grad` and the backward hooks.
    for extra in call.arguments[6:] if call.name in _WITH_FLAGS else ():
        if isinstance(extra, type):  # an untyped storage comes with a dtype
            dtype = DTYPES.get(extra.name)  # type: ignore[attr-defined]
        elif extra:
            flags = {flag: True for flag, is_set in extra.items() if is_set}
    if dtype is None or flags.keys() - {"conj", "neg"}:
        return NotImplemented

    array = _view(storage.locate(), dtype, first, _numbers(shape), _numbers(strides))
    if not flags:
        return array
    return _SignFlipped(**vars(array), flips_real="neg" in flags, flips_imaginary=len(flags) == 1)


def _numbers(recorded: Any) -> tuple[int, ...]:
    return tuple(recorded.arguments[0] if isinstance(recorded, Inert) else recorded)  # a torch.Size, or a tuple


def _view(storage: FileArray, dtype: str, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> FileArray:
    if not all(type(number) is int and number >= 0 for number in (first, *shape, *strides)):
        raise ValueError("a tensor's shape is not made of counts")
    itemsize = dtypes.itemsize(dtype)
    last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (last + 1) * itemsize > storage.shape[0]:
        raise ValueError("a tensor reaches beyond its storage")
    return FileArray(storage.open, storage.offset + first * itemsize, shape, dtype, strides, storage.check)


def _from_device(host_copy: Any, dtype_name: Any, device: Any, requires_grad: bool) -> Any:
    """XLA and some other devices save a copy on the host. NumPy's has float32 in place of bfloat16."""
    dtype = DTYPES.get(dtype_name)
    if isinstance(host_copy, PickledArray) and dtype is not None:
        return pickled_array(host_copy.to_numpy().astype(dtypes.numpy_dtype(dtype), copy=False), "torch")
    return host_copy if isinstance(host_copy, FileArray) and host_copy.dtype == dtype else NotImplemented


BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_xla_tensor": _from_device,
}
