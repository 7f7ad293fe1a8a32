"""The flags that a shell script would pass, found by reading it. Nothing is run."""

import ast
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.parsers.documents import Unknown

_UNSETTLED = "\N{REPLACEMENT CHARACTER}"
_MAX_EXPANDED_CHARS = 1 << 20
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)|(?P<end>[\n;|&]+)|(?P<word>(?:\w+\+?=\((?:\#[^\n]*|\$\(\(.*?\)\)|"[^"]*"|[^)"])*\)"""
    r"""|"(?:\\.|[^"\\])*"|'[^']*'|`[^`]*`|\$\(\((?:[^()]|\([^()]*\))*\)\)|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|[^\s;|&])+)"""
)
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^}]*))?\}|\$(\w+)")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]*\))*)\)\)")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_OPENS, _CLOSES = ("if", "case", "for", "while"), ("fi", "esac", "done")


def script_words(text: str) -> list[str]:
    """The words of the commands that have flags; if there are none, those of the variables."""
    variables: dict[str, str] = {}
    words: list[str] = []
    depth = 0
    for command in _commands(text.replace("\\\n", " ")):
        depth += (command[0] in _OPENS) - (command[0] in _CLOSES)
        while command and command[0] in ("export", "local", "readonly", "then", "else", "do"):
            command = command[1:]
        while command and (match := _ASSIGNMENT.fullmatch(command[0])):
            name, text = match[1], match[3]
            text = re.sub(r"#[^\n]*", "", text[1:-1]) if text.startswith("(") else text
            value = (f"{variables.get(name, '')} " if match[2] else "") + _expand(text, variables)
            is_conditional = depth > 0 and variables.get(name, value) != value
            variables[name], command = _either(variables[name], value) if is_conditional else value, command[1:]
        if command and command[0] not in ("echo", "printf", "pip", "mkdir"):
            expanded = _expand(" ".join(command), variables)
            words += expanded.split() if "--" in expanded else []
    return words or " ".join(variables.values()).split()


def flags_of(words: Sequence[str]) -> dict[str, Any]:
    """As for argparse, the last of two equal flags wins. One with no value is True."""
    flags: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            has_value = equals or not (following.startswith(("--", ">", "2>")) or following.endswith(".py"))
            value = value if equals else following
            unknown = Unknown("depends on a variable, a command or a condition that the script does not settle")
            flags[name.replace("_", "-")] = (unknown if _UNSETTLED in value else value) if has_value else True
    return flags


def _either(first: str, second: str) -> str:
    """A variable that a branch may change. The flags on which the two values differ are unsettled."""
    ours, theirs = flags_of(first.split()), flags_of(second.split())
    if not ours and not theirs:
        return _UNSETTLED
    differing = [f"--{name}={_UNSETTLED}" for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return " ".join([second, *differing])


def _commands(text: str) -> Iterator[list[str]]:
    command: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["word"]:
            command.append(token["word"])
        elif token["end"] and command:
            yield command
            command = []


def _expand(text: str, variables: dict[str, str]) -> str:
    budget = _MAX_EXPANDED_CHARS

    def value_of(match: re.Match[str]) -> str:
        nonlocal budget
        name = match[1] or match[3]
        value = variables.get(name) or (match[2] if match[2] is not None else "" if name in variables else _UNSETTLED)
        if (budget := budget - len(value)) < 0:
            raise InvalidValueError(f"the script's variables expand to more than {_MAX_EXPANDED_CHARS} characters")
        return value

    text = _ARITHMETIC.sub(lambda match: _calculate(match[1], variables), _VARIABLE.sub(value_of, text))
    text = re.sub(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^}]*\}|\$[@*]", _UNSETTLED, text)
    return re.sub(r"[\"']", "", text)


def _calculate(expression: str, variables: dict[str, str]) -> str:
    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right)))
        return int(variables[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))

    try:
        return str(evaluate(ast.parse(expression.strip()[:1000], mode="eval").body))
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError):
        return _UNSETTLED
