"""State that differs between ranks by design."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from hyperpar.errors import InvalidValueError

Resize = Literal["error", "keep", "reset"] | Callable[[list[Any], int, int], Any]


@dataclass
class PerRank:
    """A value that each rank gets back as its own, such as a random generator or a position in the data.

    Args:
        value: Anything that a state may hold, except tensors that are sharded over ranks. A load updates it.
        resize: What a load does when the number of ranks has changed. With `"error"` it fails. With `"keep"`, ranks
            that existed get their own value, and new ones stay as they are. With `"reset"`, all stay as they are.
            A function takes the list of saved values, the rank and the number of ranks, and returns this rank's.

    Raises:
        InvalidValueError: If `resize` is none of those.

    Examples:
        >>> import hyperpar as hp
        >>> hp.save("cursors", {"cursor": hp.PerRank(120)})
        >>> hp.load("cursors", {"cursor": hp.PerRank(0)})["cursor"].value
        120
    """

    value: Any
    resize: Resize = field(default="error", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.resize) and self.resize not in ("error", "keep", "reset"):
            raise InvalidValueError(f"resize must be 'error', 'keep', 'reset' or a function; found {self.resize!r}")
