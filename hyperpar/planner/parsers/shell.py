"""The flags that a shell script would pass, found by reading it. Nothing is run."""

import ast
import operator
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, pairwise, takewhile
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.parsers.branches import Branches
from hyperpar.planner.parsers.documents import Unknown

_UNSETTLED = "\N{REPLACEMENT CHARACTER}"
_OPTIONAL = "\N{OBJECT REPLACEMENT CHARACTER}"  # the value of a flag that a branch may add, drop or change
_MAX_EXPANDED_CHARS = 1 << 20
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)|(?P<end>[\n;|&]+)|(?P<word>(?:\w+\+?=\((?:\#[^\n]*|\$\(\(.*?\)\)|"[^"]*"|[^)"])*\)"""
    r"""|"(?:\\.|[^"\\])*"|'[^']*'|`[^`]*`|\$\(\((?:[^()]|\([^()]*\))*\)\)|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|[^\s;|&])+)"""
)
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^}]*))?\}|\$(\w+)")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]*\))*)\)\)")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_DECLARATIONS = ("export", "local", "readonly", "declare", "typeset", "-a", "-i", "-r", "-x", "-g")
_NOT_LAUNCHES = ("echo", "printf", "pip", "mkdir")


def script_words(text: str) -> list[str]:
    """The words of the commands that have flags; if there are none, those of the variables."""
    variables: dict[str, str] = {}
    launches: list[str] = []
    spent = 0

    def counted(text: str) -> str:
        nonlocal spent
        if (spent := spent + len(text)) > _MAX_EXPANDED_CHARS:
            raise _too_long()
        return text

    def value_of(word: str, may_be_unset: bool) -> str | None:
        unset = {match[1] or match[3]: "" for match in _VARIABLE.finditer(word) if may_be_unset}
        value = counted(_expand(word, ChainMap(variables, {name: "" for name in unset if not name.isdecimal()})))
        return None if _UNSETTLED in value or _OPTIONAL in value else value

    branches = Branches(value_of)
    for words, separator in _commands(text.replace("\\\n", " ")):
        command = list(dropwhile(_DECLARATIONS.__contains__, branches.follow(words, separator)))
        if (runs := branches.runs) is False:
            continue
        assignments = list(takewhile(bool, map(_ASSIGNMENT.fullmatch, command)))
        for name, appends, given in (match.groups() for match in assignments if match):
            given = re.sub(r"#[^\n]*", "", given[1:-1]) if given.startswith("(") else given
            value = (f"{variables.get(name, '')} " if appends else "") + _expand(given, variables)
            otherwise = value if runs else variables.get(name, "" if branches.is_optional else value)
            variables[name] = counted(_either(otherwise, value))
        command = command[len(assignments) :]
        if (
            command
            and command[0] not in _NOT_LAUNCHES
            and "--" in (launch := counted(_expand(" ".join(command), variables)))
        ):
            is_alternative = not runs and launches and flags_of(launches[-1].split()).keys() & flags_of(launch.split())
            launches.append(counted(_either(launches.pop(), launch)) if is_alternative else launch)
    return " ".join(launches or variables.values()).split()


def has_unread_words(words: Sequence[str]) -> bool:
    """Whether flags may come from outside the script, as with "$@" or a variable of a sourced file."""
    return any(word == _UNSETTLED and not before.startswith("--") for before, word in pairwise(words))


def flags_of(words: Sequence[str]) -> dict[str, Any]:
    """As for argparse, the last of two equal flags wins. One with no value is True."""
    flags: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            has_value = equals or not (following.startswith(("--", ">", "2>")) or following.endswith(".py"))
            value = value if equals else following
            flags[name.replace("_", "-")] = _value(value) if has_value else True
    return flags


def _value(word: str) -> str | Unknown:
    if _UNSETTLED in word or _OPTIONAL in word:
        reason = "depends on a variable, a command or a condition that the script does not settle"
        return Unknown(reason, may_be_absent=_OPTIONAL in word)
    return word


def _either(first: str, second: str) -> str:
    """A variable that a branch may change. The flags on which the two values differ are unsettled."""
    if first == second:
        return first
    ours, theirs = flags_of(first.split()), flags_of(second.split())
    if not ours and not theirs:
        return _UNSETTLED
    differing = [f"--{name}={_OPTIONAL}" for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return " ".join([second, *differing])


def _commands(text: str) -> Iterator[tuple[list[str], str]]:
    command: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["word"]:
            command.append(token["word"])
        elif token["end"] and (command or ";;" in token["end"]):
            yield command, token["end"]
            command = []


def _expand(text: str, variables: Mapping[str, str]) -> str:
    budget = _MAX_EXPANDED_CHARS

    def value_of(match: re.Match[str]) -> str:
        nonlocal budget
        name = match[1] or match[3]
        value = variables.get(name) or (match[2] if match[2] is not None else "" if name in variables else _UNSETTLED)
        if (budget := budget - len(value)) < 0:
            raise _too_long()
        return value

    text = _ARITHMETIC.sub(lambda match: _calculate(match[1], variables), _VARIABLE.sub(value_of, text))
    text = re.sub(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$[@*]", _UNSETTLED, text)
    return re.sub(r"[\"']", "", text)


def _too_long() -> InvalidValueError:
    return InvalidValueError(f"the script expands to more than {_MAX_EXPANDED_CHARS} characters; give just its flags")


def _calculate(expression: str, variables: Mapping[str, str]) -> str:
    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right)))
        return int(variables[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))

    try:
        return str(evaluate(ast.parse(expression.strip()[:1000], mode="eval").body))
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError):
        return _UNSETTLED
