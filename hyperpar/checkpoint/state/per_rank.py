"""State that differs between ranks by design."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from hyperpar.errors import InvalidValueError

Resize = Literal["error", "keep", "reset"] | Callable[[list[Any], int, int], Any]


@dataclass
class PerRank:
    """A value that each rank gets back as its own, such as an RNG or a data cursor. A load updates `value`.

    `resize` says what a load does when the world size has changed: `"error"`; `"keep"`, in which ranks that existed get
    their own value and new ones stay as they are; `"reset"`, in which all stay as they are; or a function from (every
    saved value, rank, world size) to this rank's.
    """

    value: Any
    resize: Resize = field(default="error", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.resize) and self.resize not in ("error", "keep", "reset"):
            raise InvalidValueError(f"resize must be 'error', 'keep', 'reset' or a function; found {self.resize!r}")
