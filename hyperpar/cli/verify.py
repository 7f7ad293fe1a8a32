"""`hyperpar verify`."""

import click

from hyperpar.checkpoint.locate import open_source
from hyperpar.cli.output import ANSWER_IS_NO, counted, json_option, print_json, print_line
from hyperpar.errors import DamagedError


@click.command()
@click.argument("path")
@json_option
def verify(path: str, as_json: bool) -> None:
    """Read a whole checkpoint, checking its checksums and that it has no holes or overlaps."""
    try:
        source = open_source(path)
    except DamagedError as error:
        problems, tensors, unchecked = [str(error)], 0, None
    else:
        path, problems, tensors = source.location, list(source.find_damage()), len(source.tensors)
        unchecked = (
            "; ".join(filter(None, [source.unchecked, *(f"{part} is not read" for part in source.unread)])) or None
        )
    if as_json:
        print_json({"path": path, "ok": not problems, "problems": problems, "unchecked": unchecked})
    elif problems:
        print_line(f"{path}: damaged, {counted(len(problems), 'problem')}")
        for problem in problems:
            print_line(f"  - {problem}")
    elif unchecked:
        print_line(f"{path}: ok, {counted(tensors, 'tensor')} whole, as far as can be checked: {unchecked}")
    else:
        print_line(f"{path}: ok, {counted(tensors, 'tensor')} whole and matching their checksums")
    if problems:
        raise SystemExit(ANSWER_IS_NO)
