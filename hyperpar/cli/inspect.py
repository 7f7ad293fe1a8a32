"""`hyperpar inspect`."""

from typing import Any

import click

from hyperpar.checkpoint.locate import open_source
from hyperpar.checkpoint.source import Source
from hyperpar.cli.output import byte_size, counted, json_option, print_json, print_line, print_table
from hyperpar.errors import name_ranks
from hyperpar.platform import codec


@click.command()
@click.argument("path")
@click.option("--boxes", is_flag=True, help="Show each stored box, with its file.")
@json_option
def inspect(path: str, boxes: bool, as_json: bool) -> None:
    """Show the names, shapes, dtypes and sizes in a checkpoint, and who wrote what."""
    source = open_source(path)
    source.check_files()
    stored_bytes = sum(tensor.nbytes for name, tensor in source.tensors.items() if name not in source.ties)
    if as_json:
        summary = {"path": source.location, "format": source.format, **source.details, "bytes": stored_bytes}
        tensors = {name: _tensor_json(source, name, boxes) for name in source.tensors}
        values = {name: codec.encode(value) for name, value in source.values.items()}
        print_json(summary | {"tensors": tensors, "values": values})
        return
    details = "".join(f", {key.replace('_', ' ')} {value}" for key, value in source.details.items())
    print_line(f"{source.location}: {source.format}{details}")
    print_line(
        f"{counted(len(source.tensors), 'tensor')}, {byte_size(stored_bytes)}; {counted(len(source.values), 'value')}"
    )
    if source.tensors:
        print_line()
        rows = (row for name in source.tensors for row in _tensor_rows(source, name, boxes))
        print_table(["tensor", "shape", "dtype", "size", "stored as"], rows, right=["size"])
    if source.values:
        print_line()
        print_table(["value", ""], ([name, _shortened(repr(value))] for name, value in source.values.items()))


def _tensor_json(source: Source, name: str, boxes: bool) -> dict[str, Any]:
    tensor, parts = source.tensors[name], list(source.parts(name))
    described: dict[str, Any] = {"shape": tensor.shape, "dtype": tensor.dtype, "bytes": tensor.nbytes}
    described["ranks"] = sorted({part.rank for part in parts if part.rank is not None})
    if name in source.ties:
        described["tied_to"] = source.ties[name]
    if name in source.per_rank:
        described["per_rank"] = len(source.per_rank[name])
    if boxes:
        described["boxes"] = [{**part.box._asdict(), "file": part.file, "rank": part.rank} for part in parts]
    return described


def _tensor_rows(source: Source, name: str, boxes: bool) -> list[list[object]]:
    tensor = source.tensors[name]
    if name in source.ties:
        return [[name, list(tensor.shape), tensor.dtype, "", f"tied to {source.ties[name]}"]]
    if name in source.per_rank:
        owners = counted(len(source.per_rank[name]), "rank")
        return [[name, "", "PerRank", byte_size(tensor.nbytes), f"values of {owners}"]]
    parts = list(source.parts(name))
    ranks = [part.rank for part in parts if part.rank is not None]
    stored = f"{len(parts)} {'box' if len(parts) == 1 else 'boxes'}" + (f" from {name_ranks(ranks)}" if ranks else "")
    details: list[list[object]] = [["", "", "", "", f"{part.box} in {part.file}"] for part in parts if boxes]
    return [[name, list(tensor.shape), tensor.dtype, byte_size(tensor.nbytes), stored], *details]


def _shortened(text: str, width: int = 80) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
