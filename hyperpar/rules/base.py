"""What every rule has in common.

A rule is a frozen value. Applying it takes a list of `MappedLeaf`, which says how each leaf would be stored so far,
and gives a new list. No tensor's data is touched.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.routes import LeafKind, MappedLeaf, Match

# The types of the rules' fields. `as_rules` has msgspec check the limits.
Text = Annotated[str, msgspec.Meta(max_length=1000)]
Names = Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]


class Rule(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower, forbid_unknown_fields=True):
    """A statement of how a state's leaves relate to the stored ones.

    A rule is always written from the program to the checkpoint, and the same rule serves saving and loading. Rules
    apply in order, and each sees the names and shapes that the ones before it made.

    Most rules take a *pattern*, which matches whole parts of a name, at the leftmost place it can. In a pattern,
    `{name}` captures text within one part, `*` matches any text within one part, and a leading `^` or a trailing `$`
    holds the match to that end of the name. A rule that matches a parameter applies to its optimizer state too.

    Making a rule checks nothing. The call that receives it raises `InvalidValueError` if its arguments make no sense,
    or if it does not fit a tensor that it matches.

    Use this class in type annotations. It is not meant to be extended.
    """

    def _label(self) -> str:
        """Names the rule by its first argument, which is the same on every rank even if its numbers are not."""
        first_argument = msgspec.structs.astuple(self)[0]
        return f"{type(self).__name__}({first_argument!r})"

    def _check(self) -> None:
        """Raises `InvalidValueError` if the fields, whose types are right, do not make sense."""
        raise NotImplementedError

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        """All the leaves as they are after this rule, or None if it matches none of them."""
        raise NotImplementedError


class LeafRule(Rule, frozen=True):
    """A rule that treats each matching leaf on its own. A subclass implements `_rewrite`."""

    pattern: Text

    def _check(self) -> None:
        self._compile_pattern()

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        pattern = self._compile_pattern()
        matched_any = False
        result: list[MappedLeaf] = []
        for leaf in leaves:
            match = leaf.find(pattern)
            if match is None or not self._accepts(match):
                result.append(leaf)
                continue
            matched_any = True
            with naming_in_errors(self, leaf):
                rewritten = list(self._rewrite(match))
            # A leaf has no routes if nothing on this rank contributes to it, such as another pipeline stage's layer.
            result += [new_leaf for new_leaf in rewritten if new_leaf.routes]
        return result if matched_any else None

    def _compile_pattern(self) -> re.Pattern[str]:
        return compile_pattern(self.pattern)

    def _accepts(self, match: Match) -> bool:
        """Whether the rule applies to a leaf whose name it matches."""
        return match.leaf.kind is not LeafKind.PER_RANK

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        """The leaves that take the matched leaf's place."""
        raise NotImplementedError


class ShapeRule(LeafRule, frozen=True):
    """A rule that needs a shape, and so passes over plain values unless they belong to a parameter.

    A subclass implements `_rearrange`.
    """

    def _accepts(self, match: Match) -> bool:
        return match.leaf.shape is not None

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        shape = match.leaf.shape
        assert shape is not None
        return self._rearrange(match, shape)

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        """The leaves that take the place of the matched leaf, whose shape is `shape`."""
        raise NotImplementedError


@contextmanager
def naming_in_errors(rule: Rule, leaf: MappedLeaf) -> Iterator[None]:
    """Adds the rule and the leaf to the message of an `InvalidValueError` that the block raises."""
    try:
        yield
    except InvalidValueError as error:
        raise InvalidValueError(f"the rule {rule!r:.300} does not fit {leaf.name}: {error}") from None


def resolve_dim(dim: int, dim_count: int) -> int:
    """Counts a dim from the start, where a negative one counts from the end.

    Raises:
        InvalidValueError: There is no such dim among `dim_count`.
    """
    if not -dim_count <= dim < dim_count:
        raise InvalidValueError(f"there is no dim {dim} among {dim_count} dims; correct it, or narrow the pattern")
    return dim % dim_count
