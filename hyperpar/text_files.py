"""Text files as people save them: with or without a byte-order mark, and with any line ends."""

import codecs
import os
import re
import sys
from typing import Any

from hyperpar.errors import InvalidValueError, NotFoundError, StorageError

MAX_TEXT_BYTES = 1 << 20

_LINE_END = re.compile(r"\r\n?")
_NO_BREAK_SPACE = "\xa0"

_MAX_KEY_PARTS = 32
_MAX_REASON_CHARS = 300
# Each kind of string may be left open, so that no match fails and has to be tried again further on.
_TOML_STRING_OR_COMMENT = re.compile(
    r"""
    "{3} (?: \\.? | [^\\] )*? (?: "{3,5} | \Z )
    | '{3} .*? (?: '{3,5} | \Z )
    | " (?: \\[^\n]? | [^"\\\n] )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)
_TOML_KEY_OR_VALUE = re.compile(r"[^\n=,\[\]{}]+")


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    """Reads a small text file, such as a config or a launch script.

    Args:
        path: A local file in UTF-8, in UTF-16 with a byte-order mark, or in Latin-1.
        limit: The most bytes that the file may have.

    Returns:
        The text, with Unix line ends, and with ordinary spaces in place of no-break ones.

    Raises:
        NotFoundError: There is no such file.
        StorageError: The file cannot be read.
        InvalidValueError: The file is too large, is empty, or is not text.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise NotFoundError(f"there is no file at {path}") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidValueError(f"{path} is larger than the limit of {limit >> 20} MiB; is it the right file?")

    text = _decode(data)
    if not text.strip():
        raise InvalidValueError(f"{path} is empty; is it the right file?")
    if "\0" in text:
        raise InvalidValueError(f"{path} is not text; is it the right file?")
    # Text that was copied from a web page often has no-break spaces.
    return _LINE_END.sub("\n", text).replace(_NO_BREAK_SPACE, " ")


def parse_toml(text: str, path: str) -> Any:
    """Parses TOML.

    Args:
        text: A file's text.
        path: The file's path, for errors.

    Returns:
        The top table, as a dict.

    Raises:
        InvalidValueError: The text is not valid TOML, or has a key of very many parts.
    """
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    _refuse_long_keys(text, path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error!s:.{_MAX_REASON_CHARS}}") from None


def _refuse_long_keys(text: str, path: str) -> None:
    """The parser's time and memory grow with the square of the number of a key's parts."""
    bare = _TOML_STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    for found in _TOML_KEY_OR_VALUE.finditer(bare):
        part_count = found[0].count(".") + 1
        if part_count > _MAX_KEY_PARTS:
            line = bare.count("\n", 0, found.start()) + 1
            raise InvalidValueError(
                f"{path}, line {line}: expected a TOML key of at most {_MAX_KEY_PARTS} parts, found {part_count:,} "
                "joined with dots; put it in quotes if it is one name"
            )


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        # Latin-1 accepts any bytes. A wrong guess does little harm, since only names and comments go beyond ASCII.
        return data.decode("latin-1")
