"""Rules that change only names."""

import re
from collections.abc import Iterable

from hyperpar.errors import InvalidValueError
from hyperpar.rules.base import LeafRule, Text
from hyperpar.rules.patterns import captures, check_replacement, compile_pattern
from hyperpar.rules.routes import MappedLeaf, Match


class Rename(LeafRule, frozen=True):
    """What the program calls `pattern` is stored as `to`: `Rename("layers.{i}", "blocks_{i}")`."""

    to: Text

    def _check(self) -> None:
        self._expression()
        check_replacement(self.to, captures(self.pattern))

    def _accepts(self, match: Match) -> bool:
        return True

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        yield match.renamed(self.to)


class Offset(LeafRule, frozen=True):
    """The stored index is the program's plus `by`, as for a pipeline stage: `Offset("layers.{i}", by=8)`."""

    by: int

    def _expression(self) -> re.Pattern[str]:
        if len(indices := captures(self.pattern)) != 1:
            raise InvalidValueError(f"expected one capture, for the index, as in 'layers.{{i}}'; found {len(indices)}")
        return compile_pattern(self.pattern, indices[0])

    def _accepts(self, match: Match) -> bool:
        return True

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        found = match.found
        index = int(found[1]) + self.by
        if index < 0:
            raise InvalidValueError(f"{found[1]} + {self.by} is negative")
        before, after = found.string[found.start() : found.start(1)], found.string[found.end(1) : found.end()]
        yield match.renamed("{parts}", parts=f"{before}{index}{after}")
