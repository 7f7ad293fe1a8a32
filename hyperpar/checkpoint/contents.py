"""A checkpoint's contents as NumPy arrays and plain values."""

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.checkpoint.loading.per_rank import saved_values
from hyperpar.errors import MismatchError
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import without_guessed_ties
from hyperpar.formats.single_pass import SinglePass
from hyperpar.platform.reviving import revive
from hyperpar.state.names import suggestion
from hyperpar.state.order import saved_order

_log = logging.getLogger("hyperpar")


class Contents(Mapping[str, Any]):
    """Reads and verifies a tensor each time it is asked for, and keeps none.

    The names of the checkpoint's other views can be looked up too, but are not listed.
    """

    def __init__(self, reader: Reader, reads: SinglePass | None = None) -> None:
        self._reads = reads or SinglePass(is_lasting=True)
        self._reader = reader
        self._metadata = without_guessed_ties(reader).metadata

    def __getitem__(self, name: str) -> Any:
        view = self._view_with(name)
        if view is None and name in self._reader.metadata.guessed_ties:
            view = self._reader
            _log.warning(
                "%s is not stored in %s, so this is the tensor whose memory it shared", name, self._metadata.location
            )
        if view is None:
            raise KeyError(f"{name} is not in {self._metadata.location}{suggestion(str(name), self._metadata.names)}")
        if name in view.metadata.per_rank:
            return saved_values(view, name)
        if name in view.metadata.tensors:
            with self._reads:
                return read_tensor(view, name)
        return _revived(copy.deepcopy(view.metadata.values[name]))

    def __contains__(self, name: object) -> bool:
        return self._view_with(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(saved_order(self._metadata))

    def __len__(self) -> int:
        return len(self._metadata.names)

    def __repr__(self) -> str:
        metadata = self._metadata
        return f"<{len(metadata.tensors)} tensors and {len(metadata.values)} values in {metadata.location}>"

    def _view_with(self, name: object) -> Reader | None:
        if name in self._metadata:
            return self._reader
        views = map(without_guessed_ties, self._reader.other_views())
        return next((view for view in views if name in view.metadata), None)


def _revived(value: Any) -> Any:
    try:
        return revive(value)
    except MismatchError:  # an enum has lost the member, which can still be looked at as a stand-in
        return value
