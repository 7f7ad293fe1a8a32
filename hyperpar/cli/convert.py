"""`hyperpar convert`."""

import re
import signal
import sys
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from hyperpar.cli.output import byte_size, counted, json_option, print_json, print_line, print_table, rules_option
from hyperpar.formats import convert as conversion

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_SHOWN_NAMES = 5


def _parse_size(context: click.Context, option: click.Parameter, text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None or not float(match[1]):
        raise click.BadParameter(f"expected a size such as 5GB or 500MiB, found {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--to", default=conversion.NATIVE, show_default=True, help="hyperpar, hf, dcp, orbax or mindspore.")
@click.option("--select", metavar="KEY", help="Take only what is under this key, without the key.")
@click.option("--ignore", metavar="PATTERN", multiple=True, help="Leave out the names that match.")
@rules_option
@click.option("--shard-size", "shard_bytes", default="5GB", show_default=True, callback=_parse_size, help="For hf.")
@click.option("--assets", metavar="DIR", help="Carry config and tokenizer files from here, rather than from SOURCE.")
@click.option("--dry-run", is_flag=True, help="List what would be written.")
@json_option
def convert(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Stream a checkpoint into another format."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the partial copy is removed
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task, tenths = progress.add_task("", total=None), 0

        def advance(done: int, total: int) -> None:
            nonlocal tenths
            progress.update(task, completed=done, total=total)
            if progress.disable and total and 10 * done // total > tenths:
                tenths = 10 * done // total
                click.echo(f"{10 * tenths}% of {byte_size(total)}", err=True)

        result = conversion.convert(source, destination, on_progress=advance, **options)
    if as_json:
        print_json({"path": destination, "format": options["to"], "dry_run": options["dry_run"], **asdict(result)})
        return
    if options["dry_run"]:
        print_table(
            ["tensor", "shape", "dtype"],
            ([name, list(shape), dtype] for name, (shape, dtype) in result.tensors.items()),
        )
    verb = "would write" if options["dry_run"] else "wrote"
    sizes = f"{counted(len(result.tensors), 'tensor')}, {byte_size(result.nbytes)}"
    print_line(f"{verb} {destination}: {result.source_format} to {options['to']}, {sizes}")
    if result.assets:
        print_line(f"carried along: {', '.join(result.assets)}")
    if left_out := result.left_out:
        more = f" and {len(left_out) - _SHOWN_NAMES} more" if len(left_out) > _SHOWN_NAMES else ""
        print_line(f"left out, since {options['to']} has no place for them: {', '.join(left_out[:_SHOWN_NAMES])}{more}")
    for note in result.notes:
        print_line(note)
