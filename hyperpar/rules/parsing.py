"""Takes rules from a caller or from a TOML file, and checks them."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.rules.arranging import Cast, Pad, Transpose
from hyperpar.rules.base import Rule
from hyperpar.rules.joining import Fuse, Stack
from hyperpar.rules.merging import Merge
from hyperpar.rules.renaming import Offset, Rename
from hyperpar.rules.splitting import Flat, Interleave, Split, Unstack
from hyperpar.text_files import parse_toml, read_text

MAX_FILE_BYTES = 4 << 20

Rules = tuple[Rule, ...]
RulesLike = Sequence[Rule] | Rule | str | os.PathLike[str] | None
_AnyRule = Rename | Offset | Transpose | Split | Fuse | Interleave | Stack | Unstack | Pad | Flat | Cast | Merge
_KINDS = ", ".join(kind.__name__.lower() for kind in _AnyRule.__args__)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    rule: list[dict[str, Any]] = []


def as_rules(rules: RulesLike) -> Rules:
    """Checked and immutable rules, from rules or from the path of a TOML file."""
    if isinstance(rules, str | os.PathLike):
        return _read_file(os.fspath(rules))
    listed = () if rules is None else [rules] if isinstance(rules, Rule) else rules
    if not isinstance(listed, Sequence) or not all(isinstance(rule, _AnyRule) for rule in listed):
        raise InvalidValueError(
            f"expected a list of rules from hyperpar.checkpoint.rules, or a TOML file's path; found {rules!r:.120}"
        )
    return _checked(listed, "")


def _checked(rules: Iterable[object], where: str) -> Rules:
    checked = []
    for number, given in enumerate(rules, 1):
        try:
            rule: Rule = msgspec.convert(msgspec.to_builtins(given, enc_hook=_as_builtin), _AnyRule)
            rule._check()
        except (msgspec.ValidationError, InvalidValueError) as error:
            kinds = f"; the kinds are {_KINDS}" if "kind`" in str(error) else ""
            shown = f" ({given!r:.200})" if isinstance(given, Rule) else ""
            raise InvalidValueError(f"rule {number}{shown}{where} is invalid: {error}{kinds}") from None
        checked.append(rule)
    return tuple(checked)


def _as_builtin(value: Any) -> Any:
    """Sizes are often NumPy integers."""
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidValueError(f"expected text, an integer or a list, found {value!r:.60}") from None


def _read_file(path: str) -> Rules:
    try:
        tables = msgspec.convert(parse_toml(read_text(path, MAX_FILE_BYTES), path), _File).rule
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"{path} is not a TOML file of [[rule]] tables: {error}") from None
    return _checked(tables, f" in {path}")
