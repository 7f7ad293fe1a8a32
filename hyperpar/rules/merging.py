"""The rule for files that each hold one tensor-parallel rank's part, and do not say along which dim."""

from collections.abc import Sequence

from hyperpar.rules.base import Rule, Text
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.routes import MappedLeaf


class Merge(Rule, frozen=True):
    """The `_mp_N` files' parts of the stored tensors that match lie side by side along `dim`, in rank order."""

    pattern: Text
    dim: int

    def _check(self) -> None:
        compile_pattern(self.pattern)

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        return list(leaves)  # it acts on the source
