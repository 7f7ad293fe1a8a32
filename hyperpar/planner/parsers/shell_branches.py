"""Tells whether each command of a shell script would run, as far as reading the script can."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

Truth = bool | None
"""True or False, or None where the script does not settle it."""

ValueOf = Callable[[str, bool], str | None]
"""Expands a word, or returns None if it is unsettled. The second argument makes an unset variable count as empty."""

_Kind = Literal["script", "if", "case", "loop", "function header", "function", "group"]

_KINDS_CLOSED_BY = {"fi": ("if",), "esac": ("case",), "done": ("loop",), "}": ("function", "group")}
_TEST_COMMANDS = ("[", "[[", "test")
_NUMBER_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_WILDCARD = re.compile(r"[*?\[]")
_FUNCTION_HEADER = re.compile(r"[\w-]*\(\)")

# These keep the time of reading a script in proportion to its length.
_MAX_DEPTH = 64
_MAX_WORDS_AFTER_CASE = 64


@dataclass
class _Construct:
    """An `if`, a `case`, a loop, a function or a group in braces that has begun and not yet ended.

    Attributes:
        kind: Which of those it is.
        runs: Whether its current branch runs.
        has_taken_a_branch: Whether one of its branches so far runs, which rules out the later ones.
        subject: For a `case`, the text that its patterns are matched against, if that is settled.
    """

    kind: _Kind
    runs: Truth = None
    has_taken_a_branch: Truth = False
    subject: str | None = None

    def enter_branch(self, condition: Truth) -> None:
        """Moves on to the next branch, which runs if its condition holds and no earlier one did."""
        self.runs = _all(condition, _not(self.has_taken_a_branch))
        self.has_taken_a_branch = _any(self.has_taken_a_branch, condition)


class Branches:
    """Follows a script's control flow. Give each command to `follow`, and then ask `runs` about that command."""

    def __init__(self, value_of: ValueOf) -> None:
        self._value_of = value_of
        self._open: list[_Construct] = []
        # A guard is what && or || makes a command depend on.
        self._guard: Truth = True
        self._next_guard: Truth = True
        self._case_patterns: list[str] = []
        self._expects_case_pattern = False

    @property
    def runs(self) -> Truth:
        """Whether the current command runs."""
        enclosing = self._open[-_MAX_DEPTH:]
        return _all(self._guard, *(construct.runs for construct in enclosing))

    @property
    def is_optional(self) -> bool:
        """Whether an unsettled condition decides that. A loop or a function does not count, since most do run."""
        conditionals = [construct for construct in self._open[-_MAX_DEPTH:] if construct.kind in ("if", "case")]
        return _all(self._guard, *(construct.runs for construct in conditionals)) is None

    def follow(self, words: list[str], separator: str) -> list[str]:
        """Takes the next command and the separator that ends it, and returns its words without those of control."""
        self._guard = self._next_guard
        self._next_guard = True
        words = self._follow_control_words(words, separator)

        if words and separator.startswith("&&"):
            self._next_guard = _all(self._guard, self._succeeds(words))
        elif words and separator.startswith("||"):
            self._next_guard = _not(self._succeeds(words))
        if ";;" in separator:
            self._expects_case_pattern = True
        return words

    def _succeeds(self, words: list[str]) -> Truth:
        """A command other than a test is taken to succeed. A test in the middle of a chain is not followed."""
        if words[0] not in _TEST_COMMANDS:
            return True
        if self._guard is not True:
            return None
        return self._test(words)

    def _follow_control_words(self, words: list[str], separator: str) -> list[str]:
        for index, word in enumerate(words):
            innermost = self._open[-1] if self._open else _Construct("script")
            if innermost.kind in _KINDS_CLOSED_BY.get(word, ()):
                self._open.pop()
                self._expects_case_pattern = False
            elif innermost.kind == "case" and self._expects_case_pattern:
                self._read_case_pattern(innermost, word)
            elif word == "if":
                self._open.append(_Construct("if"))
                self._open[-1].enter_branch(self._condition(words[index + 1 :], separator))
                return []
            elif word == "elif" and innermost.kind == "if":
                innermost.enter_branch(self._condition(words[index + 1 :], separator))
                return []
            elif word == "else" and innermost.kind == "if":
                innermost.enter_branch(True)
            elif word == "case" and words[index + 2 : index + 3] == ["in"]:
                return self._open_case(words[index:], separator)
            elif word in ("for", "while", "until"):
                self._open.append(_Construct("loop"))
                return []
            elif _starts_function(words[index : index + 2]):
                return self._open_function(words)
            elif word == "{" and innermost.kind == "function header":
                innermost.kind = "function"
            elif word == "{":
                self._open.append(_Construct("group", runs=self._guard))
            elif word not in ("then", "do"):
                return words[index:]
        return []

    def _open_case(self, words: list[str], separator: str) -> list[str]:
        _case, subject, _in, *rest = words
        self._open.append(_Construct("case", subject=self._value_of(subject, False)))
        self._expects_case_pattern = True
        return self._follow_control_words(rest[:_MAX_WORDS_AFTER_CASE], separator)

    def _open_function(self, words: list[str]) -> list[str]:
        """Returns the words of the body that are on the header's own line."""
        has_brace = any("{" in word for word in words)
        self._open.append(_Construct("function" if has_brace else "function header"))
        for index, word in enumerate(words):
            if word.endswith("{"):
                return words[index + 1 :]
        return []

    def _read_case_pattern(self, case: _Construct, word: str) -> None:
        """Patterns such as `3b|7b)` come one at a time, since a bar separates commands too."""
        self._case_patterns.append(word.strip("()"))
        is_last_pattern = word.endswith(")")
        if is_last_pattern:
            patterns = [self._value_of(pattern, False) for pattern in self._case_patterns]
            case.enter_branch(_matches_any(case.subject, patterns))
            self._case_patterns = []
            self._expects_case_pattern = False

    def _condition(self, words: list[str], separator: str) -> Truth:
        """Only a condition that is a single test is followed."""
        is_compound = separator.startswith(("&", "|"))
        return None if is_compound else self._test(words)

    def _test(self, words: list[str]) -> Truth:
        """Returns the outcome of `[ ... ]`, `[[ ... ]]` or `test ...`."""
        if not words or words[0] not in _TEST_COMMANDS:
            return None
        terms = words[1:] if words[0] == "test" else words[1:-1]

        if len(terms) == 2 and terms[0] in ("-z", "-n"):
            # Such a test usually supplies a default, so an unset variable counts as empty, as in ${NAME:-default}.
            value = self._value_of(terms[1], True)
            if value is None:
                return None
            return value == "" if terms[0] == "-z" else value != ""
        if len(terms) == 3:
            left, comparison, right = terms
            return _compare(self._value_of(left, False), comparison, self._value_of(right, False))
        return None


def _starts_function(first_words: list[str]) -> bool:
    """Returns whether a command starts with `function`, `name()` or `name ()`."""
    before_brace = "".join(first_words).partition("{")[0]
    return first_words[0] == "function" or _FUNCTION_HEADER.fullmatch(before_brace) is not None


def _matches_any(subject: str | None, patterns: list[str | None]) -> Truth:
    if "*" in patterns:
        return True
    if subject is None or None in patterns:
        return None
    return any(fnmatchcase(subject, pattern or "") for pattern in patterns)


def _compare(left: str | None, comparison: str, right: str | None) -> Truth:
    if left is None or right is None:
        return None
    # Whether the right side is a pattern depends on its quotes, which are gone by now.
    if _WILDCARD.search(right):
        return None
    if comparison in ("=", "=="):
        return left == right
    if comparison == "!=":
        return left != right
    if comparison in _NUMBER_COMPARISONS and _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
        return bool(_NUMBER_COMPARISONS[comparison](int(left), int(right)))
    return None


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _all(*truths: Truth) -> Truth:
    if False in truths:
        return False
    return None if None in truths else True


def _any(*truths: Truth) -> Truth:
    if True in truths:
        return True
    return None if None in truths else False
