"""One named group in a process-group tree."""

from numbers import Integral

from hyperpar.errors import InvalidValueError


class ProcessGroupNode:
    """`size` is the number of ranks in each such group; None or -1 leaves it open, and reads back as None."""

    def __init__(self, name: str, size: int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise InvalidValueError(f"a group's name must be a non-empty string; found {name!r}")
        self._name = name
        self._stated = checked_size(name, size)
        # Kept apart from the stated size, so that new leaf sizes replace a product but never what the user said.
        self._computed: int | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def size(self) -> int | None:
        return self._stated or self._computed

    @size.setter
    def size(self, size: int | None) -> None:
        self._stated, self._computed = checked_size(self._name, size), None

    def __repr__(self) -> str:
        return f"ProcessGroupNode({self._name!r}, size={self.size})"


def checked_size(name: str, size: object) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, Integral) or (int(size) < 1 and int(size) != -1):
        raise InvalidValueError(
            f"the size of group {name!r} must be a positive integer, or -1 to infer it; found {size!r}"
        )
    return None if int(size) == -1 else int(size)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
