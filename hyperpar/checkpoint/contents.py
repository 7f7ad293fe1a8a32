"""A checkpoint's contents as NumPy arrays and plain values."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.checkpoint.loading.per_rank import saved_values
from hyperpar.errors import MismatchError
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.platform.reviving import revive
from hyperpar.state.names import suggestion
from hyperpar.state.order import saved_order


class Contents(Mapping[str, Any]):
    """Reads and verifies a tensor each time it is asked for, and keeps none."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._metadata = reader.metadata

    def __getitem__(self, name: str) -> Any:
        metadata = self._metadata
        if name in metadata.per_rank:
            return saved_values(self._reader, name)
        if name in metadata.tensors:
            return read_tensor(self._reader, name)
        if name in metadata.values:
            return _revived(copy.deepcopy(metadata.values[name]))
        raise KeyError(f"{name} is not in {metadata.location}{suggestion(str(name), metadata.names)}")

    def __contains__(self, name: object) -> bool:
        return name in self._metadata

    def __iter__(self) -> Iterator[str]:
        return iter(saved_order(self._metadata))

    def __len__(self) -> int:
        return len(self._metadata.names)

    def __repr__(self) -> str:
        metadata = self._metadata
        return f"<{len(metadata.tensors)} tensors and {len(metadata.values)} values in {metadata.location}>"


def _revived(value: Any) -> Any:
    try:
        return revive(value)
    except MismatchError:  # an enum has lost the member, which can still be looked at as a stand-in
        return value
