"""Takes rules from a caller or from a TOML file, and checks them. Reading that file is the package's only I/O."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.rules.arranging import Cast, Pad, Reshape, Transpose
from hyperpar.rules.auto import AUTO, Auto
from hyperpar.rules.base import Rule
from hyperpar.rules.joining import Fuse, Stack
from hyperpar.rules.merging import Merge
from hyperpar.rules.renaming import Offset, Rename
from hyperpar.rules.splitting import Flat, Interleave, Split, Unstack
from hyperpar.text_files import parse_toml, read_text

MAX_FILE_BYTES = 4 << 20
_MAX_MESSAGE_CHARS = 500

Rules = tuple[Rule, ...]
"""Rules that `as_rules` has checked."""
RulesLike = Sequence[Rule | str] | Rule | str | os.PathLike[str] | None
"""Whatever a caller may pass as `rules=`."""

# A new rule class must be listed here.
_KnownRule = (
    Rename
    | Offset
    | Transpose
    | Reshape
    | Split
    | Fuse
    | Interleave
    | Stack
    | Unstack
    | Pad
    | Flat
    | Cast
    | Merge
    | Auto
)


class _RulesFile(msgspec.Struct, forbid_unknown_fields=True):
    rule: list[dict[str, Any]] = []


def as_rules(rules: RulesLike) -> Rules:
    """Checks a caller's rules, and makes them immutable.

    Args:
        rules: A sequence of rules, one rule, the path of a TOML file of `[[rule]]` tables, or None for no rules.
            The word `auto`, alone or in the sequence, stands for the rules that plugins will choose.

    Returns:
        The rules in order, with tuples in place of any lists among their arguments.

    Raises:
        InvalidValueError: Something is not a rule, a rule's arguments make no sense, or the file is malformed.
        HyperparError: The file cannot be read.
    """
    if rules is None:
        return ()
    if _is_auto(rules) and not os.path.isfile(AUTO):
        return (Auto(),)
    if isinstance(rules, str | os.PathLike):
        return _read_file(os.fspath(rules))
    listed = [rules] if isinstance(rules, Rule) else rules
    if not isinstance(listed, Sequence) or not all(_is_auto(rule) or isinstance(rule, _KnownRule) for rule in listed):
        raise InvalidValueError(
            f"expected a list of rules from hyperpar.checkpoint.rules, {AUTO!r}, or a TOML file's path; "
            f"found {rules!r:.120}"
        )
    return _check_each([Auto() if _is_auto(rule) else rule for rule in listed], path=None)


def _is_auto(rule: object) -> bool:
    return isinstance(rule, str) and rule == AUTO


def _read_file(path: str) -> Rules:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        contents = msgspec.convert(parse_toml(text, path), _RulesFile)
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"{path} is not a TOML file of [[rule]] tables: {_explain(error)}") from None
    return _check_each(contents.rule, path)


def _check_each(given_rules: Iterable[object], path: str | None) -> Rules:
    """Each of `given_rules` is a `Rule`, or a table of the file at `path`."""
    rules = []
    for number, given in enumerate(given_rules, start=1):
        try:
            rules.append(_check_one(given))
        except (msgspec.ValidationError, InvalidValueError) as error:
            which = f"rule {number} ({given!r:.200})" if path is None else f"rule {number} in {path}"
            raise InvalidValueError(f"{which} is invalid: {_explain(error)}") from None
    if rules.count(Auto()) > 1:
        raise InvalidValueError(f"{AUTO!r} is among the rules {rules.count(Auto())} times; list it once")
    return tuple(rules)


def _check_one(given: object) -> Rule:
    # msgspec checks types and limits only when it converts, so a rule is taken apart and put together again.
    fields = msgspec.to_builtins(given, enc_hook=_as_integer)
    rule: Rule = msgspec.convert(fields, _KnownRule)
    rule._check()
    return rule


def _as_integer(value: Any) -> int:
    """Converts a value that msgspec does not know. Sizes are often NumPy integers."""
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidValueError(f"expected text, an integer or a list, found {value!r:.60}") from None


def _explain(error: Exception) -> str:
    """The error's message, followed by the valid kinds if it is about a table's `kind`."""
    message = f"{error!s:.{_MAX_MESSAGE_CHARS}}"  # it may quote a key or a value of any length
    if "kind`" not in message:
        return message
    kinds = ", ".join(rule_class.__name__.lower() for rule_class in get_args(_KnownRule))
    return f"{message}; the kinds are {kinds}"
