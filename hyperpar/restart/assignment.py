"""Which ranks train, and which wait as spares. The active ranks are always the first ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from hyperpar.errors import InvalidValueError
from hyperpar.restart.state import FrozenState, Mode


class RankAssignment(ABC):
    """Every rank must come to the same sizes."""

    @abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class ShiftRanks(RankAssignment):
    """Closes the gaps that lost ranks leave, keeping the others' order."""

    def __call__(self, state: FrozenState) -> FrozenState:
        if state.rank in state.lost_ranks:
            return replace(state, active_rank=None, mode=Mode.TERMINATED)
        rank, size = (
            state.rank - sum(lost < state.rank for lost in state.lost_ranks),
            state.world_size - len(state.lost_ranks),
        )
        shifted = replace(state, rank=rank, world_size=size, lost_ranks=frozenset())
        return with_active_size(shifted, min(size, state.active_world_size))


class ActivateAllRanks(RankAssignment):
    def __call__(self, state: FrozenState) -> FrozenState:
        return with_active_size(state, state.world_size)


@dataclass(frozen=True)
class MaxActiveWorldSize(RankAssignment):
    max_active_world_size: int

    def __post_init__(self) -> None:
        _check_positive(self.max_active_world_size)

    def __call__(self, state: FrozenState) -> FrozenState:
        return with_active_size(state, min(state.active_world_size, self.max_active_world_size))


@dataclass(frozen=True)
class ActiveWorldSizeDivisibleBy(RankAssignment):
    divisor: int

    def __post_init__(self) -> None:
        _check_positive(self.divisor)

    def __call__(self, state: FrozenState) -> FrozenState:
        return with_active_size(state, state.active_world_size // self.divisor * self.divisor)


def with_active_size(state: FrozenState, size: int) -> FrozenState:
    if state.mode is Mode.TERMINATED:
        return state
    if state.rank < size:
        return replace(state, active_rank=state.rank, active_world_size=size, mode=Mode.ACTIVE)
    return replace(state, active_rank=None, active_world_size=size, mode=Mode.INACTIVE)


def _check_positive(size: int) -> None:
    if not isinstance(size, int) or size < 1:
        raise InvalidValueError(f"expected a number of ranks, 1 or more; found {size!r}")
