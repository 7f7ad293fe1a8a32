"""From a program's objects to named leaves, and back. The names here add a kind of state."""

from hyperpar.platform import Branch, Growing, Kept
from hyperpar.state.kinds import StateKind, register_kind

__all__ = ["Branch", "Growing", "Kept", "StateKind", "register_kind"]
