"""Rendering that all commands share. Names from files are shown as text, never as markup or terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import click

ANSWER_IS_NO = 1
_MAX_WRAPPED_ROWS = 200  # rich fits a table to the terminal, but takes nearly a millisecond for each row
_MAX_COLUMN_WIDTH = 160

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
rules_option = click.option("--rules", metavar="FILE", help="A TOML file of rules; for convert, also the word auto.")


class BadInput(click.ClickException):
    exit_code = 2

    def format_message(self) -> str:
        return "\n".join(map(printable, self.message.split("\n")))


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_line(text: str = "", *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """`right` names the columns to align on the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
    if sys.stdout.isatty() and len(cells) <= _MAX_WRAPPED_ROWS:
        _print_wrapped(cells, right)
        return
    columns = [_padded(column, column[0] in right) for column in zip_longest(*cells, fillvalue="")]
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _print_wrapped(cells: list[list[str]], right: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers, *rows = cells
    columns = [Column(Text(name), justify="right" if name in right else "left", overflow="fold") for name in headers]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def _padded(column: Sequence[str], is_right: bool) -> list[str]:
    widths = [_display_width(cell) for cell in column]
    # One very long cell juts out, rather than widening every row.
    column_width = max(width for width in (0, *widths) if width <= _MAX_COLUMN_WIDTH)
    paddings = (" " * (column_width - width) for width in widths)
    return [padding + cell if is_right else cell + padding for cell, padding in zip(column, paddings, strict=True)]


def _display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
