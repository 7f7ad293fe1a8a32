"""Converts a config's values as people type them. Each function raises ValueError or TypeError if it cannot."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

TRUE_WORDS = ("true", "yes", "on", "1")
FALSE_WORDS = ("false", "no", "off", "0")

_MAX_SIZE = 1 << 32
_MAX_LIST_DEPTH = 2


@dataclass(frozen=True)
class Unknown:
    """Stands for a value that the file does not settle. It is an error only if a parser needs the value.

    Attributes:
        reason: The rest of a sentence that starts with the key.
        may_be_absent: Whether the key itself is in doubt, and not only its value.
    """

    reason: str
    may_be_absent: bool = False


def as_text(value: Any) -> str:
    """Returns a single value as text, with full-width digits and the like made plain."""
    if isinstance(value, list | Mapping):
        raise TypeError
    return unicodedata.normalize("NFKC", str(value)).strip()


def as_choice(value: Any, choices: tuple[str, ...]) -> str:
    """Returns the choice that a value names, in any case."""
    # A spreadsheet may save 1 as 1.0.
    word = as_text(value).lower().removesuffix(".0")
    if word not in choices:
        raise ValueError
    return word


def as_flag(value: Any) -> bool:
    """Returns the truth of a value such as true, "off" or 1."""
    return as_choice(value, TRUE_WORDS + FALSE_WORDS) in TRUE_WORDS


def as_number(value: Any) -> float:
    """Returns a finite number that is not negative."""
    if isinstance(value, bool):
        raise TypeError
    number = float(as_text(value))
    if not 0 <= number < math.inf:
        raise ValueError
    return number


def as_size(value: Any, least: int) -> int:
    """Returns a whole number that is `least` or more."""
    if isinstance(value, bool):
        raise TypeError
    text = as_text(value)
    # In some countries 4.000 is four, and in others it is four thousand.
    is_ambiguous = re.fullmatch(r"\d+\.\d{3}", text) is not None
    number = float(text)
    if is_ambiguous or not number.is_integer() or not least <= number <= _MAX_SIZE:
        raise ValueError
    return int(number)


def as_sizes(value: Any, least: int, depth: int = 0) -> Any:
    """Returns a whole number, a tuple of them or a tuple of such tuples. Text such as "6,8" counts as a list."""
    if isinstance(value, str) and "," in value:
        value = value.strip("[]() ").rstrip(",").split(",")
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if is_list and depth < _MAX_LIST_DEPTH:
        return tuple(as_sizes(item, least, depth + 1) for item in value)
    return as_size(value, least)


def is_flat_list(sizes: Any, length: int) -> bool:
    """Returns whether a result of `as_sizes` is a tuple of exactly `length` numbers."""
    return isinstance(sizes, tuple) and len(sizes) == length and all(isinstance(size, int) for size in sizes)
