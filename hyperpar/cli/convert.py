"""`hyperpar convert`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from hyperpar.checkpoint import convert as conversion
from hyperpar.cli.output import byte_size, counted, json_option, print_json, print_line, print_table, rules_option
from hyperpar.formats.registry import NATIVE_NAME

_SIZE = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SHOWN_NAMES = 5


def _parse_size(context: click.Context, option: click.Parameter, text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None or not float(match["number"]):
        raise click.BadParameter(f"expected a size such as 5GB or 500MiB, found {text!r}")
    base = 1024 if match["binary"] else 1000
    power = _POWERS[(match["prefix"] or "").lower()]
    return int(float(match["number"]) * base**power)


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--to",
    metavar="FORMAT",
    default=NATIVE_NAME,
    help="hyperpar, hf, peft, dcp, deepspeed, orbax or mindspore. The default is the format of --like, or hyperpar.",
)
@click.option("--like", metavar="CHECKPOINT", help="Export with this checkpoint's format, structure and names.")
@click.option("--select", metavar="KEY", help="Take only what is under this key, without the key.")
@click.option("--ignore", metavar="PATTERN", multiple=True, help="Leave out the names that match.")
@rules_option
@click.option(
    "--shard-size",
    "shard_bytes",
    metavar="SIZE",
    default="5GB",
    show_default=True,
    callback=_parse_size,
    help="The largest file of an export to hf.",
)
@click.option("--assets", metavar="DIR", help="Carry config and tokenizer files from here, rather than from SOURCE.")
@click.option("--dry-run", is_flag=True, help="List what would be written.")
@json_option
def convert(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Stream a checkpoint into another format."""
    if click.get_current_context().get_parameter_source("to") is ParameterSource.DEFAULT:
        del options["to"]  # so that --like decides
    with _progress_on_stderr() as on_progress:
        result = conversion.convert(source, destination, on_progress=on_progress, **options)
    if as_json:
        print_json({"path": destination, "dry_run": options["dry_run"], **asdict(result)})
    else:
        _print_result(result, destination, options["dry_run"])


@contextmanager
def _progress_on_stderr() -> Iterator[Callable[[int, int], None]]:
    """A terminal gets a bar. A log gets a line for each tenth."""
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    is_terminal = sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal) as bar:
        task = bar.add_task("", total=None)
        tenths_shown = 0

        def show(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            tenths = 10 * done // total if total else 0
            if not is_terminal and tenths > tenths_shown:
                tenths_shown = tenths
                click.echo(f"{10 * tenths}% of {byte_size(total)}", err=True)

        yield show


def _print_result(result: conversion.Conversion, destination: str, is_dry_run: bool) -> None:
    if is_dry_run:
        rows = ([name, list(shape), dtype] for name, (shape, dtype) in result.tensors.items())
        print_table(["tensor", "shape", "dtype"], rows)
    verb = "would write" if is_dry_run else "wrote"
    sizes = f"{counted(len(result.tensors), 'tensor')}, {byte_size(result.nbytes)}"
    print_line(f"{verb} {destination}: {result.source_format} to {result.format}, {sizes}")
    if result.assets:
        print_line(f"carried along: {', '.join(result.assets)}")
    if result.left_out:
        shown = ", ".join(result.left_out[:_SHOWN_NAMES])
        hidden_count = len(result.left_out) - _SHOWN_NAMES
        more = f" and {hidden_count} more" if hidden_count > 0 else ""
        print_line(f"left out, since {result.format} has no place for them: {shown}{more}")
    for rule in result.rules:
        print_line(f"chosen rule: {rule}")
    for note in result.notes:
        print_line(note)
