"""Whether a command of a shell script would run, as far as reading the script can tell."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

Truth = bool | None
"""None where the script does not settle it."""

_EQUALITIES = {"=": True, "==": True, "!=": False}
_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ENDS = {"fi": ("if",), "esac": ("case",), "done": ("loop",), "}": ("function", "group")}
_FILLERS = ("then", "do")
_MAX_DEPTH = 64


@dataclass
class _Construct:
    kind: str
    runs: Truth = None
    """The current branch."""
    passed: Truth = False
    """Whether an earlier branch was taken."""
    subject: str | None = None

    def enter(self, condition: Truth) -> None:
        self.runs = _all(condition, _not(self.passed))
        self.passed = _not(_all(_not(self.passed), _not(condition)))


class Branches:
    """`value_of` expands a word, or gives None. Its second argument asks for an unset variable to count as empty."""

    def __init__(self, value_of: Callable[[str, bool], str | None]) -> None:
        self._value_of, self._open = value_of, list[_Construct]()
        self._guard: Truth = True
        self._next_guard: Truth = True
        self._patterns: list[str] = []
        self._wants_pattern = False

    @property
    def runs(self) -> Truth:
        return _all(self._guard, *(construct.runs for construct in self._open[-_MAX_DEPTH:]))

    @property
    def is_optional(self) -> bool:
        """Whether a condition decides. A loop or a function is likelier than not to run."""
        chosen = (construct.runs for construct in self._open[-_MAX_DEPTH:] if construct.kind in ("if", "case"))
        return _all(self._guard, *chosen) is None

    def follow(self, words: list[str], separator: str) -> list[str]:
        """Takes the next command and what ends it. Returns what is left of it without the words of control."""
        is_chained, self._guard, self._next_guard = self._next_guard is not True, self._next_guard, True
        words = self._without_control(words, separator)
        if separator.startswith(("&&", "||")) and words:
            is_test = words[0] in ("[", "[[", "test")
            outcome = None if is_chained and is_test else self._test(words) if is_test else True
            self._next_guard = _all(self._guard, outcome) if separator.startswith("&&") else _not(outcome)
        self._wants_pattern |= ";;" in separator
        return words

    def _without_control(self, words: list[str], separator: str) -> list[str]:
        for at, word in enumerate(words):
            inner = self._open[-1] if self._open else _Construct("script")
            if inner.kind in _ENDS.get(word, ()):
                self._open.pop()
                self._wants_pattern = False
            elif inner.kind == "case" and self._wants_pattern:
                self._patterns.append(word.strip("()"))
                if word.endswith(")"):
                    inner.enter(self._matches(inner.subject))
            elif word == "if" or (word == "elif" and inner.kind == "if"):
                self._open += [_Construct("if")] * (word == "if")
                is_simple = not separator.startswith(("&", "|"))
                self._open[-1].enter(self._test(words[at + 1 :]) if is_simple else None)
                return []
            elif word == "else" and inner.kind == "if":
                inner.enter(True)
            elif word == "case" and words[at + 2 : at + 3] == ["in"]:
                self._open.append(_Construct("case", subject=self._value_of(words[at + 1], False)))
                self._wants_pattern = True
                return self._without_control(words[at + 3 : at + 3 + _MAX_DEPTH], separator)
            elif word in ("for", "while", "until"):
                self._open.append(_Construct("loop"))
                return []
            elif word == "function" or re.fullmatch(r"[\w-]*\(\)\{?", "".join(words[at : at + 2]).partition("{")[0]):
                self._open.append(_Construct("function" if any("{" in part for part in words) else "header"))
                return next((words[end + 1 :] for end, part in enumerate(words) if part.endswith("{")), [])
            elif word == "{" and inner.kind == "header":
                inner.kind = "function"
            elif word == "{":
                self._open.append(_Construct("group", self._guard))
            elif word not in _FILLERS:
                return words[at:]
        return []

    def _matches(self, subject: str | None) -> Truth:
        patterns = [self._value_of(pattern, False) for pattern in self._patterns]
        self._patterns, self._wants_pattern = [], False
        if "*" in patterns:
            return True
        if subject is None or None in patterns:
            return None
        return any(fnmatchcase(subject, pattern or "") for pattern in patterns)

    def _test(self, words: list[str]) -> Truth:
        terms = words[1:-1] if words[:1] in (["["], ["[["]) else words[1:] if words[:1] == ["test"] else []
        if len(terms) == 2 and terms[0] in ("-z", "-n"):
            value = self._value_of(terms[1], True)  # as for ${NAME:-default}
            return None if value is None else bool(value) == (terms[0] == "-n")
        if len(terms) != 3:
            return None
        left, right = self._value_of(terms[0], False), self._value_of(terms[2], False)
        if left is None or right is None or re.search(r"[*?\[]", right):
            return None
        if terms[1] in _EQUALITIES:
            return (left == right) == _EQUALITIES[terms[1]]
        if terms[1] in _ORDERS and all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
            return bool(_ORDERS[terms[1]](int(left), int(right)))
        return None


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _all(*truths: Truth) -> Truth:
    return False if False in truths else None if None in truths else True
