"""Patterns, which match names, and replacements, which make new ones.

The *parts* of a name are the texts between its dots. A pattern, such as `layers.{i}.*_proj`, matches a run of whole
parts. In it, `{i}` is a *capture*: it matches text within one part, and a replacement can use that text.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from hyperpar.errors import InvalidValueError

_CAPTURE = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_CAPTURE_OR_CHARACTER = re.compile(rf"{_CAPTURE.pattern}|.", re.ASCII | re.DOTALL)
# Each capture or star in a part multiplies the time that a failing search takes.
_MAX_WILDCARDS_IN_A_PART = 3

# The regular expressions that a pattern is made of.
_ANY_TEXT_IN_A_PART = "[^.]*"
_SOME_TEXT_IN_A_PART = "[^.]+"
_INDEX = "0|[1-9][0-9]{0,17}"  # It has no leading zeros, so that two names never have the same index.
_START_OF_A_PART = "(?<![^.])"
_END_OF_A_PART = "(?![^.])"


def captures(text: str) -> list[str]:
    """The names of the captures in a pattern or a replacement, in order."""
    return _CAPTURE.findall(text)


def index_capture(separate: str, stacked: str) -> str:
    """Finds the capture that stands for a layer's index.

    Args:
        separate: The pattern or replacement for one layer, such as `layers.{i}`.
        stacked: The one for the stack of all layers, such as `layers`.

    Returns:
        The name of the capture that only `separate` has.

    Raises:
        InvalidValueError: There is no such capture, or there are several.
    """
    extra = set(captures(separate)) - set(captures(stacked))
    if len(extra) != 1:
        raise InvalidValueError(
            f"{separate!r} must have exactly one capture that {stacked!r} lacks, for the index, as in 'layers.{{i}}'"
        )
    return extra.pop()


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str, index: str | None = None) -> re.Pattern[str]:
    """Turns a pattern into a regular expression, to be used with `search`.

    Args:
        pattern: The pattern.
        index: The name of a capture that should match only a number.

    Returns:
        An expression with a named group for each capture.

    Raises:
        InvalidValueError: The pattern is malformed.
    """
    body = pattern.removeprefix("^").removesuffix("$")
    _check_pattern(body, pattern)
    start = r"\A" if pattern.startswith("^") else _START_OF_A_PART
    middle = _CAPTURE_OR_CHARACTER.sub(lambda token: _translate(token, index), body)
    end = r"\Z" if pattern.endswith("$") else _END_OF_A_PART
    return re.compile(start + middle + end)


def check_replacement(replacement: str, available: list[str]) -> None:
    """Checks the text that is to replace a match. It may be empty, which removes the matched parts.

    Args:
        replacement: The text.
        available: The names of the captures that it may use.

    Raises:
        InvalidValueError: The text is malformed, or uses another capture.
    """
    if replacement:
        _check_text(replacement, shown=replacement, forbidden="{}^$\\*")
    for name in captures(replacement):
        if name not in available:
            raise InvalidValueError(f"{replacement!r} uses {{{name}}}, which the pattern does not capture")


def substitute(found: re.Match[str], replacement: str, extra: Mapping[str, object]) -> str:
    """Makes a new name from one that a pattern matched.

    Args:
        found: The pattern's match in the old name.
        replacement: The text to put in place of the matched parts.
        extra: Values for the replacement's captures, besides those that the pattern matched.

    Returns:
        The new name.
    """
    values = {**found.groupdict(), **extra}
    before = found.string[: found.start()]
    middle = _CAPTURE.sub(lambda capture: str(values[capture[1]]), replacement)
    after = found.string[found.end() :]
    if middle:
        return before + middle + after
    # The matched parts are removed, and one of the dots beside them goes too.
    if after:
        return before + after.removeprefix(".")
    return before.removesuffix(".")


def _translate(token: re.Match[str], index: str | None) -> str:
    """The regular expression for one capture, or one other character, of a pattern."""
    text = token[0]
    capture = token[1]
    if capture is not None:
        expression = _INDEX if capture == index else _SOME_TEXT_IN_A_PART
        return f"(?P<{capture}>{expression})"
    if text == "*":
        return _ANY_TEXT_IN_A_PART
    return re.escape(text)


def _check_pattern(body: str, pattern: str) -> None:
    """`body` is the pattern without its leading `^` and its trailing `$`."""
    _check_text(body, shown=pattern, forbidden="{}^$\\")
    names = captures(body)
    if len(set(names)) < len(names):
        raise InvalidValueError(f"the pattern {pattern!r} has a capture twice; give each its own name")
    for part in body.split("."):
        if "**" in part:
            raise InvalidValueError(f"the pattern {pattern!r} has '**'; a pattern already covers everything under it")
        wildcard_count = part.count("*") + len(captures(part))
        if wildcard_count > _MAX_WILDCARDS_IN_A_PART:
            raise InvalidValueError(f"{part!r:.80} has more than {_MAX_WILDCARDS_IN_A_PART} captures and stars")


def _check_text(text: str, shown: str, forbidden: str) -> None:
    """Refuses empty parts, outer spaces, and `forbidden` characters outside captures. An error quotes `shown`."""
    has_empty_part = "" in text.split(".")
    if has_empty_part or text != text.strip():
        raise InvalidValueError(f"{shown!r} has an empty part or a stray space; expected a name such as 'layers.{{i}}'")
    for character in _CAPTURE.sub("", text):
        if character in forbidden:
            raise InvalidValueError(
                f"{shown!r} has a stray {character!r}; a pattern may have {{capture}}, *, a leading ^ and a "
                "trailing $, and a new name may have {capture}"
            )
