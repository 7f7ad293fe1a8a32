"""`hyperpar inspect`."""

from collections.abc import Hashable, Mapping
from typing import Any

import click

from hyperpar.checkpoint.locate import find_run, open_checkpoint
from hyperpar.checkpoint.survey import open_latest
from hyperpar.cli.folding import Fold, fold
from hyperpar.cli.output import byte_size, counted, json_option, print_json, print_line, print_table
from hyperpar.cli.run_listing import listing_as_json, print_listing
from hyperpar.errors import HyperparError, name_ranks
from hyperpar.formats.reader import Part, Reader
from hyperpar.formats.renaming import without_guessed_ties
from hyperpar.metadata import Metadata
from hyperpar.platform import codec
from hyperpar.runs.listing import list_run
from hyperpar.runs.run import Run

_VALUE_WIDTH = 80


@click.command()
@click.argument("path")
@click.option("--all", "unfolded", is_flag=True, help="Give each name a line, rather than folding numbered ones.")
@click.option("--boxes", is_flag=True, help="Show each stored box, with its file. This implies --all.")
@json_option
def inspect(path: str, unfolded: bool, boxes: bool, as_json: bool) -> None:
    """Show the names, shapes, dtypes and sizes in a checkpoint, and who wrote what.

    For a run's directory, list its steps first, and then show the latest.
    """
    run = find_run(path)
    run_keys: dict[str, Any] = {}
    if run is None:
        reader = without_guessed_ties(open_checkpoint(path))
        reader.check_files()
    else:
        reader, run_keys = _inspect_run(Run(run.storage, run.stores), as_json)
    if as_json:
        print_json(_as_json(reader, boxes) | run_keys)
    else:
        _print_tables(reader, unfolded=unfolded or boxes, with_boxes=boxes)


def _inspect_run(run: Run, as_json: bool) -> tuple[Reader, dict[str, Any]]:
    """Returns the latest step, and the keys to add to its JSON. Without JSON, it prints the steps instead."""
    try:
        latest = open_latest(run)
    except HyperparError:
        # A run that cannot be resumed is the one whose steps a user most needs to see.
        if not as_json:
            print_listing(run.storage.location, list_run(run, {}), None)
        raise
    listing = list_run(run, latest.faults)
    if as_json:
        return latest.result, listing_as_json(listing, latest.found.step)
    print_listing(run.storage.location, listing, run.path(latest.found))
    print_line()
    return latest.result, {}


def _stored_bytes(metadata: Metadata) -> int:
    return sum(tensor.nbytes for name, tensor in metadata.tensors.items() if name not in metadata.ties)


def _details(metadata: Metadata) -> Mapping[str, str | int]:
    """The step is added, unless the format shows it under a name of its own."""
    if metadata.step is None or "iteration" in metadata.details:
        return metadata.details
    return {**metadata.details, "step": metadata.step}


def _as_json(reader: Reader, with_boxes: bool) -> dict[str, Any]:
    metadata = reader.metadata
    return {
        "path": metadata.location,
        "format": metadata.format,
        **_details(metadata),
        **({"unread": metadata.unread} if metadata.unread else {}),
        **({"notes": metadata.notes} if metadata.notes else {}),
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


def _print_tables(reader: Reader, *, unfolded: bool, with_boxes: bool) -> None:
    metadata = reader.metadata
    details = "".join(f", {key.replace('_', ' ')} {value}" for key, value in _details(metadata).items())
    print_line(f"{metadata.location}: {metadata.format}{details}")
    tensors = f"{counted(len(metadata.tensors), 'tensor')}, {byte_size(_stored_bytes(metadata))}"
    print_line(f"{tensors}; {counted(len(metadata.values), 'value')}")

    tiles = {name: list(reader.tiles(name)) for name in metadata.tensors}
    tensor_folds = _folds({name: _description(metadata, name, tiles[name]) for name in tiles}, unfolded)
    if tensor_folds:
        rows = []
        for folded in tensor_folds:
            rows.append(_tensor_row(metadata, folded, tiles))
            name = folded.names[0]
            if with_boxes and name not in metadata.ties and name not in metadata.per_rank:
                rows += [["", "", "", "", f"{tile.box} in {tile.file}"] for tile in tiles[name]]
        print_line()
        print_table(["tensor", "shape", "dtype", "size", "stored as"], rows, right=["size"])

    texts = {name: repr(value) for name, value in metadata.values.items()}
    value_folds = _folds(texts, unfolded)
    if value_folds:
        print_line()
        print_table(["value", ""], ([label, _shortened(texts[names[0]])] for label, names in value_folds))

    if len(tensor_folds) + len(value_folds) < len(metadata.names):
        print_line()
        print_line("Numbered names that are alike share a line; --all lists each.")
    if metadata.caveats:
        print_line()
    for caveat in metadata.caveats:
        print_line(caveat)


def _folds(descriptions: Mapping[str, Hashable], unfolded: bool) -> list[Fold]:
    return [Fold(name, [name]) for name in descriptions] if unfolded else fold(descriptions)


def _description(metadata: Metadata, name: str, tiles: list[Part]) -> Hashable:
    """What tensors must have in common to share a line. Their writers may differ, since ranks take turns."""
    return metadata.tensors[name], len(tiles), metadata.ties.get(name), len(metadata.per_rank.get(name, ()))


def _tensor_row(metadata: Metadata, folded: Fold, tiles: Mapping[str, list[Part]]) -> list[object]:
    label, names = folded
    name = names[0]
    tensor = metadata.tensors[name]
    if name in metadata.ties:
        return [label, list(tensor.shape), tensor.dtype, "", f"tied to {metadata.ties[name]}"]

    size = byte_size(tensor.nbytes)
    each = ""
    if len(names) > 1:
        size = f"{len(names):,} x {size}"
        each = " each"
    if name in metadata.per_rank:
        return [label, "", "PerRank", size, f"values of {counted(len(metadata.per_rank[name]), 'rank')}"]

    box_count = len(tiles[name])
    stored_as = f"{box_count} {'box' if box_count == 1 else 'boxes'}{each}"
    ranks = {tile.rank for member in names for tile in tiles[member] if tile.rank is not None}
    if ranks:
        stored_as += f" from {name_ranks(ranks)}"
    return [label, list(tensor.shape), tensor.dtype, size, stored_as]


def _shortened(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."
