"""Shows a file that hyperpar exported under the names that its source had."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hyperpar import dtypes
from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.files import decode_json
from hyperpar.formats.mindspore.index import Index
from hyperpar.formats.reader import Part, Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import Metadata, StoredTensor, renamed
from hyperpar.platform import codec


class ExportedView(RenamedReader):
    """The source of an export.

    Args:
        file: The file, under MindSpore's names.
        index_text: The index that it holds.
        others: The views that any of MindSpore's files has.
    """

    def __init__(self, file: Reader, index_text: str, others: Sequence[Reader]) -> None:
        index = decode_json(index_text.encode(), Index, file.metadata.location)
        super().__init__(file, index.tensors, _described(file.metadata, index))
        self._others = others

    def other_views(self) -> Sequence[Reader]:
        return self._others

    def tiles(self, name: str) -> Iterable[Part]:
        return super().tiles(name) if name in self.stored_names else ()


def _described(stored: Metadata, index: Index) -> Metadata:
    has_tensors = all(name in stored.tensors for name in index.tensors.values())
    has_dtypes = all(dtype in dtypes.DTYPES for dtype in index.empty.values())
    has_ties = all(name in index.tensors for tie in index.ties.items() for name in tie)
    if not (has_tensors and has_dtypes and has_ties):
        raise DamagedError(f"{stored.location} is damaged: its index does not fit its tensors; export it again")
    try:
        values = {name: codec.decode(value) for name, value in index.values.items()}
    except InvalidValueError as error:
        raise DamagedError(f"the index of {stored.location} is damaged: {error}; export it again") from None

    shown = renamed(stored, index.tensors)
    empty = {name: StoredTensor((0,), dtype) for name, dtype in index.empty.items()}
    return replace(
        shown,
        format="mindspore",
        tensors={**shown.tensors, **empty},
        ties={**shown.ties, **index.ties},
        values=values,
        optional=frozenset(index.optional),
        step=stored.step if index.step is None else index.step,
    )
