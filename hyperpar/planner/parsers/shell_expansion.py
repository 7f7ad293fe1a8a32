"""Expands a shell script's variables and arithmetic. What would need a command to be run is marked as unsettled."""

import ast
import operator
import re
from collections.abc import Mapping

from hyperpar.errors import InvalidValueError
from hyperpar.planner.parsers.shell_flags import UNSETTLED

_MAX_EXPANDED_CHARS = 1 << 20
_MAX_EXPRESSION_CHARS = 1000

_VARIABLE = re.compile(
    r"""
      \$\{ (?P<braced>\w+) (?:\[[@*]\])? (?: :?[-=] (?P<default>[^}]*) )? \}    # ${NAME}, ${NAME[@]}, ${NAME:-default}
    | \$ (?P<bare>\w+)                                                          # $NAME
    """,
    re.VERBOSE,
)
_ARITHMETIC = re.compile(r"\$\(\( (?P<expression> (?: [^()] | \([^()]*\) )* ) \)\)", re.VERBOSE)
_OTHER_SUBSTITUTION = re.compile(
    r"""
      \$\( (?: [^()] | \([^()]*\) )* \)    # $(command)
    | `[^`]*`                              # `command`
    | \$\{[^}]*\}                          # any other kind of ${...}
    | \$[@*]                               # the script's own arguments
    """,
    re.VERBOSE,
)
_QUOTE = re.compile(r"[\"']")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


class Budget:
    """Limits how much text expansion may make, since a few lines can double a variable again and again."""

    def __init__(self) -> None:
        self._spent_chars = 0

    def spend(self, text: str) -> str:
        """Counts the text and returns it, or raises an InvalidValueError if the limit is passed."""
        self._spent_chars += len(text)
        if self._spent_chars > _MAX_EXPANDED_CHARS:
            raise InvalidValueError(
                f"the script expands to more than {_MAX_EXPANDED_CHARS} characters; give just its flags"
            )
        return text


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Returns the text with its variables and arithmetic replaced by their values, and without its quotes."""
    budget = Budget()
    text = _VARIABLE.sub(lambda match: budget.spend(_variable_value(match, variables)), text)
    text = _ARITHMETIC.sub(lambda match: _calculate(match["expression"], variables), text)
    text = _OTHER_SUBSTITUTION.sub(UNSETTLED, text)
    return _QUOTE.sub("", text)


def variable_names(text: str) -> list[str]:
    """Returns the names of the variables that the text uses."""
    return [match["braced"] or match["bare"] for match in _VARIABLE.finditer(text)]


def _variable_value(match: re.Match[str], variables: Mapping[str, str]) -> str:
    name = match["braced"] or match["bare"]
    if variables.get(name):
        return variables[name]
    if match["default"] is not None:
        return match["default"]
    # A variable that the script never sets may come from its environment.
    return "" if name in variables else UNSETTLED


def _calculate(expression: str, variables: Mapping[str, str]) -> str:
    """The four operations are written alike in the shell and in Python, so Python's parser reads them."""
    try:
        tree = ast.parse(expression.strip()[:_MAX_EXPRESSION_CHARS], mode="eval")
        return str(_evaluate(tree.body, variables))
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError):
        return UNSETTLED


def _evaluate(node: ast.expr, variables: Mapping[str, str]) -> int:
    if isinstance(node, ast.BinOp):
        operation = _OPERATORS[type(node.op)]
        return int(operation(_evaluate(node.left, variables), _evaluate(node.right, variables)))
    if isinstance(node, ast.Name):
        return int(variables[node.id])
    return int(ast.literal_eval(node))
