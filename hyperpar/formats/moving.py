"""Takes leaves from an open file into a larger checkpoint, under other names."""

from collections.abc import Iterable, Mapping

from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.metadata import is_under, renamed


def moved_names(names: Iterable[str], old_key: str, new_key: str) -> dict[str, str]:
    """For the names under one key, each name under another key, and the name that it had."""
    moved = {}
    for name in names:
        if is_under(name, old_key):
            rest = name.removeprefix(old_key).removeprefix(".") if old_key else name
            moved[".".join(part for part in (new_key, rest) if part)] = name
    return moved


def add_renamed(table: TileTable, reader: TiledReader, stored_names: Mapping[str, str]) -> None:
    """Adds some of a reader's leaves. `stored_names` has, for each new name, the reader's."""
    shown = renamed(reader.metadata, stored_names)
    for name, tensor in shown.tensors.items():
        table.add(name, tensor, reader.foreign_tiles(stored_names[name]))
    table.values |= shown.values
    table.ties |= shown.ties
    table.guessed_ties |= shown.guessed_ties
    table.origins |= shown.origins
    table.containers |= {name: list(found) for name, found in shown.containers.items() if name}
    table.optional |= shown.optional
    table.add_annotations(shown)


def add_moved(table: TileTable, reader: TiledReader, old_key: str, new_key: str) -> None:
    """Adds everything that a reader has under one key, under another."""
    add_renamed(table, reader, moved_names(reader.metadata.names, old_key, new_key))
