"""One named group in a process-group tree."""

from numbers import Integral
from typing import TypeGuard

from hyperpar.errors import InvalidValueError

# A user may write this, as well as `None`, for a size that is to be inferred.
_OPEN_SIZE = -1


class ProcessGroupNode:
    """One way in which a job's ranks divide into groups of equal size, such as the data-parallel groups.

    Args:
        name: What the groups are called. It must be unique in its tree.
        size: The number of ranks in each such group. `None` or -1 leaves it open, to be set or inferred later.

    Raises:
        InvalidValueError: The name is empty or is not a string, or the size is neither open nor a positive integer.

    Examples:
        >>> ProcessGroupNode("dp", -1)
        ProcessGroupNode('dp', size=None)
    """

    def __init__(self, name: str, size: int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidValueError(f"a group's name must be a non-empty string; found {name!r}")
        self._name = name
        self._stated_size = checked_size(name, size)
        # The tree sets this to the product of the children's sizes. It is kept apart from the stated size, so that new
        # sizes of the leaves replace a product, but never what the user said.
        self._computed_size: int | None = None

    @property
    def name(self) -> str:
        """What the groups are called."""
        return self._name

    @property
    def size(self) -> int | None:
        """The number of ranks in each group, as stated or as the tree computed it. It is `None` while it is open."""
        return self._stated_size or self._computed_size

    @size.setter
    def size(self, size: int | None) -> None:
        self._stated_size = checked_size(self._name, size)
        self._computed_size = None

    def __repr__(self) -> str:
        return f"ProcessGroupNode({self._name!r}, size={self.size})"


def checked_size(name: str, size: object) -> int | None:
    """Returns a group's size as an `int`, or `None` if it is open. Raises `InvalidValueError` for anything else."""
    if size is None:
        return None
    if is_integer(size):
        if int(size) == _OPEN_SIZE:
            return None
        if int(size) >= 1:
            return int(size)
    raise InvalidValueError(f"the size of group {name!r} must be a positive integer, or -1 to infer it; found {size!r}")


def is_integer(value: object) -> TypeGuard[int]:
    """Says whether a value is one of Python's or NumPy's integers. A boolean is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)
