"""`hyperpar inspect`."""

from typing import Any

import click

from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.cli.output import byte_size, counted, json_option, print_json, print_line, print_table
from hyperpar.errors import name_ranks
from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata
from hyperpar.platform import codec

_VALUE_WIDTH = 80


@click.command()
@click.argument("path")
@click.option("--boxes", is_flag=True, help="Show each stored box, with its file.")
@json_option
def inspect(path: str, boxes: bool, as_json: bool) -> None:
    """Show the names, shapes, dtypes and sizes in a checkpoint, and who wrote what."""
    reader = open_checkpoint(path)
    reader.check_files()
    if as_json:
        print_json(_as_json(reader, boxes))
    else:
        _print_tables(reader, boxes)


def _stored_bytes(metadata: Metadata) -> int:
    return sum(tensor.nbytes for name, tensor in metadata.tensors.items() if name not in metadata.ties)


def _as_json(reader: Reader, with_boxes: bool) -> dict[str, Any]:
    metadata = reader.metadata
    return {
        "path": metadata.location,
        "format": metadata.format,
        **metadata.details,
        "bytes": _stored_bytes(metadata),
        "tensors": {name: _tensor_as_json(reader, name, with_boxes) for name in metadata.tensors},
        "values": {name: codec.encode(value) for name, value in metadata.values.items()},
    }


def _tensor_as_json(reader: Reader, name: str, with_boxes: bool) -> dict[str, Any]:
    metadata = reader.metadata
    tensor = metadata.tensors[name]
    tiles = list(reader.tiles(name))
    described: dict[str, Any] = {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "bytes": tensor.nbytes,
        "ranks": sorted({tile.rank for tile in tiles if tile.rank is not None}),
    }
    if name in metadata.ties:
        described["tied_to"] = metadata.ties[name]
    if name in metadata.per_rank:
        described["per_rank"] = len(metadata.per_rank[name])
    if with_boxes:
        described["boxes"] = [{**tile.box._asdict(), "file": tile.file, "rank": tile.rank} for tile in tiles]
    return described


def _print_tables(reader: Reader, with_boxes: bool) -> None:
    metadata = reader.metadata
    details = "".join(f", {key.replace('_', ' ')} {value}" for key, value in metadata.details.items())
    print_line(f"{metadata.location}: {metadata.format}{details}")
    tensors = f"{counted(len(metadata.tensors), 'tensor')}, {byte_size(_stored_bytes(metadata))}"
    print_line(f"{tensors}; {counted(len(metadata.values), 'value')}")
    if metadata.tensors:
        print_line()
        rows = (row for name in metadata.tensors for row in _tensor_rows(reader, name, with_boxes))
        print_table(["tensor", "shape", "dtype", "size", "stored as"], rows, right=["size"])
    if metadata.values:
        print_line()
        print_table(["value", ""], ([name, _shortened(repr(value))] for name, value in metadata.values.items()))


def _tensor_rows(reader: Reader, name: str, with_boxes: bool) -> list[list[object]]:
    metadata = reader.metadata
    tensor = metadata.tensors[name]
    if name in metadata.ties:
        return [[name, list(tensor.shape), tensor.dtype, "", f"tied to {metadata.ties[name]}"]]
    if name in metadata.per_rank:
        owners = counted(len(metadata.per_rank[name]), "rank")
        return [[name, "", "PerRank", byte_size(tensor.nbytes), f"values of {owners}"]]

    tiles = list(reader.tiles(name))
    stored_as = f"{len(tiles)} {'box' if len(tiles) == 1 else 'boxes'}"
    ranks = [tile.rank for tile in tiles if tile.rank is not None]
    if ranks:
        stored_as += f" from {name_ranks(ranks)}"
    rows: list[list[object]] = [[name, list(tensor.shape), tensor.dtype, byte_size(tensor.nbytes), stored_as]]
    if with_boxes:
        rows += [["", "", "", "", f"{tile.box} in {tile.file}"] for tile in tiles]
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."
