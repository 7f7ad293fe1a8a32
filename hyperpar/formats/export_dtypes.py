"""Refuses the export of a tensor whose dtype the other tool lacks."""

from collections.abc import Callable

from hyperpar import dtypes
from hyperpar.errors import UnsupportedFormatError
from hyperpar.metadata import Metadata


def check_dtypes(metadata: Metadata, is_storable: Callable[[str], bool], complaint: str) -> None:
    """Raises an `UnsupportedFormatError` for the first tensor that a format cannot hold.

    Args:
        metadata: What is to be exported.
        is_storable: Says whether the format has a dtype.
        complaint: How the message starts, up to the dtype's name.
    """
    for name, tensor in metadata.tensors.items():
        if not is_storable(tensor.dtype):
            remedy = "leave it out" if tensor.dtype in dtypes.PACKED else "cast it with a rule"
            raise UnsupportedFormatError(f"{complaint} {tensor.dtype}, as {name} is; {remedy}")
