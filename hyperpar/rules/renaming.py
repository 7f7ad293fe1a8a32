"""Rules that change only names. They are the only ones that apply to every kind of leaf."""

import re
from collections.abc import Iterable

from hyperpar.errors import InvalidValueError
from hyperpar.rules.base import LeafRule, Text
from hyperpar.rules.patterns import captures, check_replacement, compile_pattern
from hyperpar.rules.routes import MappedLeaf, Match


class Rename(LeafRule, frozen=True):
    """What the program calls `pattern` is stored as `to`. The rest of each name is kept.

    Args:
        pattern: Matches the parts of a name to replace.
        to: What replaces them. It may use the pattern's captures. If it is empty, the matched parts are removed.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Rename
        >>> state = {"layers": [{"bias": np.ones(2)}, {"bias": np.ones(2)}]}
        >>> hp.save("renamed", state, rules=[Rename("layers.{i}", "block_{i}")])
        >>> sorted(hp.read("renamed"))
        ['block_0.bias', 'block_1.bias']
    """

    to: Text

    def _check(self) -> None:
        super()._check()
        check_replacement(self.to, captures(self.pattern))

    def _accepts(self, match: Match) -> bool:
        return True

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        return [match.renamed(self.to)]


class Offset(LeafRule, frozen=True):
    """The stored index is the program's plus `by`, as for a pipeline stage that numbers its own layers from zero.

    Args:
        pattern: Matches the parts of a name that hold the index. It has exactly one capture, which is the index.
        by: What to add. It may be negative, as long as no stored index is.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> from hyperpar.checkpoint.rules import Offset
        >>> stage = {"layers": [{"bias": np.ones(2)}, {"bias": np.ones(2)}]}
        >>> hp.save("second_stage", stage, rules=[Offset("layers.{i}", by=8)])
        >>> sorted(hp.read("second_stage"))
        ['layers.8.bias', 'layers.9.bias']
    """

    by: int

    def _compile_pattern(self) -> re.Pattern[str]:
        names = captures(self.pattern)
        if len(names) != 1:
            raise InvalidValueError(f"expected one capture, for the index, as in 'layers.{{i}}'; found {len(names)}")
        return compile_pattern(self.pattern, index=names[0])

    def _accepts(self, match: Match) -> bool:
        return True

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        found = match.found
        index = int(found[1])
        stored_index = index + self.by
        if stored_index < 0:
            raise InvalidValueError(f"{index} + {self.by} is negative")
        before_index = found.string[found.start() : found.start(1)]
        after_index = found.string[found.end(1) : found.end()]
        # The new text goes in as a capture's value, so that braces in a name are not taken for captures.
        return [match.renamed("{text}", text=f"{before_index}{stored_index}{after_index}")]
