"""What every rule has in common."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.routes import LeafKind, MappedLeaf, Match

Text = Annotated[str, msgspec.Meta(max_length=1000)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]


class Rule(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower, forbid_unknown_fields=True):
    """The base of the rules in this package. Its methods are not public, and it is not meant to be extended."""

    def _label(self) -> str:
        """The same on every rank, even if the rule's numbers are not."""
        return f"{type(self).__name__}({msgspec.structs.astuple(self)[0]!r})"

    def _check(self) -> None:
        """Raises if the fields, whose types are right, do not make sense."""
        raise NotImplementedError

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        """None if the rule matches nothing."""
        raise NotImplementedError


class LeafRule(Rule, frozen=True):
    """Treats each leaf on its own."""

    pattern: Text

    def _check(self) -> None:
        self._expression()

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        expression, matched = self._expression(), False
        result: list[MappedLeaf] = []
        for leaf in leaves:
            match = leaf.find(expression)
            if match is None or not self._accepts(match):
                result.append(leaf)
                continue
            matched = True
            with blaming(self, leaf):
                result += [part for part in self._rewrite(match) if part.routes]
        return result if matched else None

    def _expression(self) -> re.Pattern[str]:
        return compile_pattern(self.pattern)

    def _accepts(self, match: Match) -> bool:
        return match.leaf.kind is not LeafKind.PER_RANK

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        raise NotImplementedError


class ShapeRule(LeafRule, frozen=True):
    """Has nothing to say about plain values, unless they belong to a parameter."""

    def _accepts(self, match: Match) -> bool:
        return match.leaf.shape is not None

    def _rewrite(self, match: Match) -> Iterable[MappedLeaf]:
        return self._rearrange(match, match.leaf.shape or ())

    def _rearrange(self, match: Match, shape: Shape) -> Iterable[MappedLeaf]:
        raise NotImplementedError


@contextmanager
def blaming(rule: Rule, leaf: MappedLeaf) -> Iterator[None]:
    try:
        yield
    except InvalidValueError as error:
        raise InvalidValueError(f"the rule {rule!r:.300} does not fit {leaf.name}: {error}") from None


def resolve_dim(dim: int, dims: int) -> int:
    if not -dims <= dim < dims:
        raise InvalidValueError(f"there is no dim {dim} among {dims} dims; correct it, or narrow the pattern")
    return dim % dims
