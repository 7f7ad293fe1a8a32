"""A rule that optimizer state does not follow, for a tool that rearranges the weights alone as it saves."""

from collections.abc import Sequence

from hyperpar.rules.base import Rule
from hyperpar.rules.routes import MappedLeaf


class WeightsOnly(Rule, frozen=True):
    rule: Rule

    def _label(self) -> str:
        return self.rule._label()

    def _check(self) -> None:
        self.rule._check()

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        changed = self.rule._apply([leaf for leaf in leaves if leaf.link is None])
        if changed is None:
            return None
        return changed + [leaf for leaf in leaves if leaf.link is not None]
