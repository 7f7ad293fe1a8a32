"""What a rank knows about the job at the start of an attempt."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import NamedTuple

from hyperpar.errors import InvalidValueError

_UNSET = -1


class Mode(Enum):
    INITIALIZED = "initialized"
    ACTIVE = "active"
    INACTIVE = "inactive"
    """A spare."""
    TERMINATED = "terminated"


class Restart(NamedTuple):
    """The end of one attempt."""

    time: float
    """As `time.time()` gives it."""
    is_preemption: bool = False
    attempt_seconds: float = 0.0


@dataclass(frozen=True)
class FrozenState:
    """The active and initial values default to `rank` and `world_size`."""

    rank: int
    world_size: int
    _: KW_ONLY
    active_rank: int | None = _UNSET
    """None for a spare."""
    active_world_size: int = _UNSET
    initial_rank: int = _UNSET
    initial_world_size: int = _UNSET
    iteration: int = 0
    """0 on the first attempt."""
    mode: Mode = Mode.INITIALIZED
    fn_exception: BaseException | None = None
    """What ended the last attempt on this rank."""
    history: tuple[Restart, ...] = ()
    lost_ranks: frozenset[int] = frozenset()
    """Gaps in the world, which `ShiftRanks` closes."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise InvalidValueError(f"expected a rank from 0 to {self.world_size - 1}, found {self.rank}")
        for name in ("active_rank", "active_world_size", "initial_rank", "initial_world_size"):
            if getattr(self, name) == _UNSET:
                object.__setattr__(self, name, getattr(self, name.partition("_")[2]))
