"""From a program's objects to named leaves, and back. A plugin adds a kind of state with the names here."""

from hyperpar.platform import Branch, Growing, Kept
from hyperpar.state.kinds import StateKind

__all__ = ["Branch", "Growing", "Kept", "StateKind"]
