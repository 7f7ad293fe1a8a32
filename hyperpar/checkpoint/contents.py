"""A checkpoint's contents as NumPy arrays and plain values."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.checkpoint.loading.records import saved_values
from hyperpar.checkpoint.names import suggestion
from hyperpar.checkpoint.source import Source


class Contents(Mapping[str, Any]):
    """Reads and verifies a tensor each time it is asked for, and keeps none."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._names = dict.fromkeys([*source.tensors, *source.values])

    def __getitem__(self, name: str) -> Any:
        if name in self._source.per_rank:
            return saved_values(self._source, name)
        if name in self._source.tensors:
            return self._source.read_tensor(name)
        if name in self._source.values:
            return copy.deepcopy(self._source.values[name])
        raise KeyError(f"{name} is not in {self._source.location}{suggestion(str(name), self._names)}")

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self._source.tensors)} tensors and {len(self._source.values)} values in {self._source.location}>"
