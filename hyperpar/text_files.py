"""Text files as people save them: with or without a byte-order mark, and with any line ends."""

import os
import re
import sys
from typing import Any

from hyperpar.errors import InvalidValueError, NotFoundError, StorageError

MAX_TEXT_BYTES = 1 << 20


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise NotFoundError(f"there is no file at {path}") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidValueError(f"{path} is larger than the limit of {limit >> 20} MiB; is it the right file?")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # only names and comments can be other than ASCII
    if "\0" in text or not text.strip():
        raise InvalidValueError(f"{path} is {'not text' if text.strip() else 'empty'}; is it the right file?")
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")


def parse_toml(text: str, path: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}") from None
