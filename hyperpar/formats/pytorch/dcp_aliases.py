"""Keeps in a DCP export what programs written for earlier releases ask for: every leaf under the source's name."""

from collections.abc import Iterable, Iterator, Mapping

from hyperpar.formats.pytorch.dcp_entries import Item, dcp_keys, flattened
from hyperpar.formats.pytorch.exports.contents import Entry, Stored
from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata
from hyperpar.state.paths import stored_path


def aliases(reader: Reader, names: Iterable[str], items: Mapping[str, Item]) -> dict[str, Item]:
    """Items for those of the source's names that the export lacks. A tensor shares the data of its other name."""
    found = (pair for name in names if name not in items for pair in _items_of(reader, name))
    return {name: item for name, item in found if name not in items}


def with_dotted_keys(metadata: Metadata, entries: Mapping[str, Entry], items: Mapping[str, Item]) -> dict[str, Item]:
    """The items whose path in the state was not recorded, each with its whole dotted name as its one key.

    `dcp_to_torch_save` nests by an item's keys, and programs written for earlier releases expect these to be flat.
    """
    return {
        name: items[name]._replace(keys=(name,))
        for name, entry in entries.items()
        if isinstance(entry.content, Stored) and entry.content.name not in metadata.origins
        if name in items and items[name].keys != (name,)
    }


def _items_of(reader: Reader, name: str) -> Iterator[tuple[str, Item]]:
    metadata = reader.metadata
    if name in metadata.tensors:
        keys = dcp_keys(stored_path(metadata, name)) if name in metadata.origins else (name,)
        yield name, Item(keys, [Entry((), Stored(reader, name))], metadata.tensors[name])
        return
    for keys, value in flattened(dcp_keys(stored_path(metadata, name)), metadata.values[name]):
        yield ".".join(map(str, keys)), Item(keys, [Entry((), value)])
