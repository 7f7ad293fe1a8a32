"""`hyperpar verify`."""

from typing import NamedTuple

import click

from hyperpar.checkpoint.locate import find_run, open_checkpoint
from hyperpar.checkpoint.survey import open_latest
from hyperpar.cli.output import ANSWER_IS_NO, counted, json_option, print_json, print_line
from hyperpar.errors import DamagedError, MismatchError
from hyperpar.formats.reader import Reader
from hyperpar.formats.single_pass import in_single_pass
from hyperpar.formats.step_names import wrong_name_fault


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


@in_single_pass()
def _verify(path: str) -> _Result:
    try:
        reader, problems = _open(path)
    except (DamagedError, MismatchError) as error:
        return _Result(path, [str(error)])
    metadata = reader.metadata
    problems += reader.find_damage()
    caveats = metadata.caveats
    if metadata.unchecked:
        caveats.insert(0, metadata.unchecked)
    return _Result(metadata.location, problems, len(metadata.tensors), "; ".join(caveats) or None)


def _open(path: str) -> tuple[Reader, list[str]]:
    """Also returns what is wrong with the checkpoint's place: its name, or the later steps of its run."""
    run = find_run(path)
    if run is None:
        reader = open_checkpoint(path)
        fault = wrong_name_fault(reader.metadata.location, reader.metadata.step)
        return reader, [] if fault is None else [fault]
    latest = open_latest(run)
    return latest.result, [f"the later step {found.step} is damaged: {fault}" for found, fault in latest.faults.items()]
