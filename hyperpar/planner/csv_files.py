"""Reads the rows of a table of runs from a CSV file, as spreadsheets and people save one."""

import csv
import io
import re
from collections.abc import Iterator

from hyperpar.errors import InvalidValueError
from hyperpar.text_files import read_text

_MAX_TABLE_BYTES = 64 << 20
_MAX_HEADER_LINE = 20
_DELIMITERS = ",;\t|"
_HEADER = re.compile(r"\bhardware\b.*\bseq\b|\bseq\b.*\bhardware\b", re.IGNORECASE)


def read_rows(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line number, and its filled cells by column. Empty rows and comments are skipped."""
    lines = read_text(path, _MAX_TABLE_BYTES).splitlines(keepends=True)
    title_lines = _count_title_lines(lines, path)
    delimiter = max(_DELIMITERS, key=lines[title_lines].count)
    text = "".join(lines[title_lines:])
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        columns = _column_names(next(reader), path)
        for raw_cells in reader:
            line = title_lines + reader.line_num
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or raw_cells[0].startswith("#"):
                continue
            if any(cells[len(columns) :]):
                raise InvalidValueError(f"{path}, line {line}: more cells than the header has")
            yield line, {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
    except csv.Error as error:
        raise InvalidValueError(f"{path}, line {title_lines + reader.line_num}, is not valid CSV: {error}") from None


def _count_title_lines(lines: list[str], path: str) -> int:
    """Returns how many lines come before the header."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        if _HEADER.search(line):
            return index
    raise InvalidValueError(f"{path} is no table of runs: expected a header with columns such as hardware, seq and gbs")


def _column_names(header: list[str], path: str) -> list[str]:
    """Returns the names in lower case, with underscores for spaces and hyphens."""
    names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise InvalidValueError(f"{path} has the column {name} twice; remove one")
    return names
