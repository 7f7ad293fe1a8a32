"""Finds the words that a shell script would pass to the program it launches. The script is read, and never run."""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise

from hyperpar.planner.parsers.shell_branches import Branches
from hyperpar.planner.parsers.shell_expansion import Budget, expand, variable_names
from hyperpar.planner.parsers.shell_flags import OPTIONAL, UNSETTLED, flags_of, is_settled

_TOKEN = re.compile(
    r"""
      (?P<comment> \#[^\n]* )
    | (?P<separator> [\n;|&]+ )
    | (?P<word> (?:
          \w+\+?=\( (?: \#[^\n]* | \$\(\(.*?\)\) | "[^"]*" | [^)"] )* \)    # NAME=(an array, on any number of lines)
        | " (?: \\. | [^"\\] )* "                                           # "text"
        | '[^']*'                                                           # 'text'
        | `[^`]*`                                                           # `command`
        | \$\(\( (?: [^()] | \([^()]*\) )* \)\)                             # $((arithmetic))
        | \$\( (?: [^()] | \([^()]*\) )* \)                                 # $(command)
        | \$\{[^}]*\}                                                       # ${variable}
        | [^\s;|&]                                                          # any other character
      )+ )
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"(?P<name>\w+)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
_COMMENT = re.compile(r"#[^\n]*")
_DECLARATION_WORDS = ("export", "local", "readonly", "declare", "typeset", "-a", "-i", "-r", "-x", "-g")
_NOT_LAUNCHES = ("echo", "printf", "pip", "mkdir")


def script_words(text: str) -> list[str]:
    """Returns the words of the script's commands that have flags. If none has, it returns those of its variables."""
    script = _Script()
    joined_lines = text.replace("\\\n", " ")
    for words, separator in _commands(joined_lines):
        script.read_command(words, separator)
    return " ".join(script.launches or script.variables.values()).split()


def has_unread_words(words: Sequence[str]) -> bool:
    """Returns whether flags may come from outside the script, as with "$@" or a variable of a sourced file."""
    for previous_word, word in pairwise(words):
        is_value_of_a_flag = previous_word.startswith("--")
        if word == UNSETTLED and not is_value_of_a_flag:
            return True
    return False


def _commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Yields each command's words, and the separator that ends it."""
    words: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        separator = token["separator"]
        if token["word"]:
            words.append(token["word"])
        # The end of a branch of `case` matters even if the branch is empty.
        elif separator and (words or ";;" in separator):
            yield words, separator
            words = []


class _Script:
    """What is known of a script, from the commands read so far.

    Attributes:
        variables: Each variable's value.
        launches: The expanded text of each command that has flags.
    """

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.launches: list[str] = []
        self._budget = Budget()
        self._branches = Branches(self._settled_value)

    def read_command(self, words: list[str], separator: str) -> None:
        """Takes in the script's next command."""
        words = self._branches.follow(words, separator)
        if self._branches.runs is False:
            return

        words = list(dropwhile(lambda word: word in _DECLARATION_WORDS, words))
        for index, word in enumerate(words):
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment is None:
                self._launch(words[index:])
                return
            self._assign(assignment["name"], assignment["value"], appends=bool(assignment["appends"]))

    def _assign(self, name: str, text: str, appends: bool) -> None:
        is_array = text.startswith("(")
        if is_array:
            text = _COMMENT.sub("", text[1:-1])
        value = expand(text, self.variables)
        if appends:
            value = f"{self.variables.get(name, '')} {value}"

        # If the assignment may not run, the variable may keep its old value. A variable that is first set in a loop or
        # a function is taken as set, but one that a condition sets may stay empty.
        if not self._branches.runs:
            if name in self.variables:
                value = _either(self.variables[name], value)
            elif self._branches.is_optional:
                value = _either("", value)
        self.variables[name] = self._budget.spend(value)

    def _launch(self, words: list[str]) -> None:
        if words[0] in _NOT_LAUNCHES:
            return
        launch = self._budget.spend(expand(" ".join(words), self.variables))
        if "--" not in launch:
            return

        # A launch that may not run, and that repeats a flag of the last one, is another branch's version of it.
        may_be_alternative = self.launches and not self._branches.runs
        if may_be_alternative and _share_a_flag(self.launches[-1], launch):
            self.launches[-1] = self._budget.spend(_either(self.launches[-1], launch))
        else:
            self.launches.append(launch)

    def _settled_value(self, word: str, unset_is_empty: bool) -> str | None:
        """Returns what a word of a condition expands to, or None if the script does not settle that."""
        empty_variables = {}
        if unset_is_empty:
            # The script's own arguments, such as $1, stay unknown.
            empty_variables = {name: "" for name in variable_names(word) if not name.isdecimal()}
        value = self._budget.spend(expand(word, ChainMap(self.variables, empty_variables)))
        return value if is_settled(value) else None


def _share_a_flag(first: str, second: str) -> bool:
    return not flags_of(first.split()).keys().isdisjoint(flags_of(second.split()))


def _either(first: str, second: str) -> str:
    """Returns text that stands for one of two texts. Of texts with flags, only the flags that differ are unsettled."""
    if first == second:
        return first
    first_flags = flags_of(first.split())
    second_flags = flags_of(second.split())
    if not first_flags and not second_flags:
        return UNSETTLED

    # The last of two equal flags wins, so a mark at the end takes the place of the flag's value.
    words = [second]
    for name in first_flags | second_flags:
        if first_flags.get(name) != second_flags.get(name):
            words.append(f"--{name}={OPTIONAL}")
    return " ".join(words)
