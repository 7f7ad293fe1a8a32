"""What the word `"auto"` becomes in a list of rules, until the plugins have said which rules it stands for."""

from collections.abc import Sequence

from hyperpar.errors import InvalidValueError
from hyperpar.rules.base import Rule
from hyperpar.rules.routes import MappedLeaf

AUTO = "auto"


class Auto(Rule, frozen=True):
    """Holds the place of the rules that `choose_rules` finds."""

    def __repr__(self) -> str:
        return repr(AUTO)

    def _label(self) -> str:
        return repr(self)

    def _check(self) -> None:
        """There are no fields to check."""

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        raise InvalidValueError(f"{self!r} cannot be used here; pass the rules themselves")
