"""A rule's pattern: a run of whole parts of a name, such as `layers.{i}.*_proj`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from hyperpar.errors import InvalidValueError

_CAPTURE = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_TOKEN = re.compile(rf"{_CAPTURE.pattern}|.", re.ASCII | re.DOTALL)
_MAX_WILDCARDS_IN_A_PART = 3  # each one multiplies the time that a failing search takes


def captures(text: str) -> list[str]:
    return _CAPTURE.findall(text)


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str, index: str | None = None) -> re.Pattern[str]:
    """The capture called `index` matches only a number."""
    body = pattern.removeprefix("^").removesuffix("$")
    _check_text(body, pattern, forbidden="{}^$\\")
    if len(set(captures(body))) < len(captures(body)):
        raise InvalidValueError(f"the pattern {pattern!r} has a capture twice; give each its own name")
    for part in body.split("."):
        if "**" in part:
            raise InvalidValueError(f"the pattern {pattern!r} has '**'; a pattern already covers everything under it")
        if part.count("*") + len(captures(part)) > _MAX_WILDCARDS_IN_A_PART:
            raise InvalidValueError(f"{part!r:.80} has more than {_MAX_WILDCARDS_IN_A_PART} captures and stars")

    def translate(token: re.Match[str]) -> str:
        if token[1] is None:
            return "[^.]*" if token[0] == "*" else re.escape(token[0])
        return f"(?P<{token[1]}>0|[1-9][0-9]{{0,17}})" if token[1] == index else f"(?P<{token[1]}>[^.]+)"

    start = r"\A" if pattern.startswith("^") else "(?<![^.])"
    end = r"\Z" if pattern.endswith("$") else "(?![^.])"
    return re.compile(start + _TOKEN.sub(translate, body) + end)


def check_replacement(replacement: str, available: list[str]) -> None:
    """An empty replacement removes the matched parts."""
    if replacement:
        _check_text(replacement, replacement, forbidden="{}^$\\*")
    if unknown := [name for name in captures(replacement) if name not in available]:
        raise InvalidValueError(f"{replacement!r} uses {{{unknown[0]}}}, which the pattern does not capture")


def substitute(found: re.Match[str], replacement: str, extra: Mapping[str, object]) -> str:
    """The name with `replacement` in place of the matched parts."""
    values = {**found.groupdict(), **extra}
    middle = _CAPTURE.sub(lambda capture: str(values[capture[1]]), replacement)
    before, after = found.string[: found.start()], found.string[found.end() :]
    return before + middle + after if middle else before + after[1:] if after else before[:-1]


def _check_text(text: str, shown: str, forbidden: str) -> None:
    if "" in text.split(".") or text != text.strip():
        raise InvalidValueError(f"{shown!r} has an empty part or a stray space; expected a name such as 'layers.{{i}}'")
    if stray := [character for character in _CAPTURE.sub("", text) if character in forbidden]:
        raise InvalidValueError(
            f"{shown!r} has a stray {stray[0]!r}; a pattern may have {{capture}}, *, a leading ^ and a trailing $, "
            "and a new name may have {capture}"
        )
