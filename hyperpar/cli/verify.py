"""`hyperpar verify`."""

from typing import NamedTuple

import click

from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.cli.output import ANSWER_IS_NO, counted, json_option, print_json, print_line
from hyperpar.errors import DamagedError


class _Result(NamedTuple):
    path: str
    problems: list[str]
    tensor_count: int = 0
    unchecked: str | None = None


@click.command()
@click.argument("path")
@json_option
def verify(path: str, as_json: bool) -> None:
    """Read a whole checkpoint, checking its checksums and that it has no holes or overlaps."""
    path, problems, tensor_count, unchecked = _verify(path)
    tensors = counted(tensor_count, "tensor")
    if as_json:
        print_json({"path": path, "ok": not problems, "problems": problems, "unchecked": unchecked})
    elif problems:
        print_line(f"{path}: damaged, {counted(len(problems), 'problem')}")
        for problem in problems:
            print_line(f"  - {problem}")
    elif unchecked:
        print_line(f"{path}: ok, {tensors} whole, as far as can be checked: {unchecked}")
    else:
        print_line(f"{path}: ok, {tensors} whole and matching their checksums")
    if problems:
        raise SystemExit(ANSWER_IS_NO)


def _verify(path: str) -> _Result:
    try:
        reader = open_checkpoint(path)
    except DamagedError as error:
        return _Result(path, [str(error)])
    metadata = reader.metadata
    caveats = [f"{part} is not read" for part in metadata.unread]
    if metadata.unchecked:
        caveats.insert(0, metadata.unchecked)
    return _Result(metadata.location, list(reader.find_damage()), len(metadata.tensors), "; ".join(caveats) or None)
