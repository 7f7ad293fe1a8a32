"""Refuses the export of a tensor whose dtype the other tool lacks."""

from collections.abc import Callable

from hyperpar import dtypes
from hyperpar.errors import UnsupportedFormatError
from hyperpar.metadata import Metadata
from hyperpar.rules.casting import family

# A rule casts only within a family.
_USUAL_DTYPES = {"float": "float32", "int": "int8", "complex": "complex64"}


def check_dtypes(metadata: Metadata, is_storable: Callable[[str], bool], complaint: str) -> None:
    """Raises an `UnsupportedFormatError` for the first tensor that a format cannot hold.

    Args:
        metadata: What is to be exported.
        is_storable: Says whether the format has a dtype.
        complaint: How the message starts, up to the dtype's name.
    """
    for name, tensor in metadata.tensors.items():
        if not is_storable(tensor.dtype):
            wider = _USUAL_DTYPES.get(family(tensor.dtype), tensor.dtype)
            can_be_cast = tensor.dtype not in dtypes.PACKED and is_storable(wider)
            remedy = f"cast it with a rule, as to {wider}" if can_be_cast else "leave it out"
            raise UnsupportedFormatError(f"{complaint} {tensor.dtype}, as {name} is; {remedy}")
