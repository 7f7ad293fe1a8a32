"""Retry control: one policy for restarting in process, with `Wrapper`, and under `hyperpar run`."""

from hyperpar.restart.assignment import (
    ActivateAllRanks,
    ActiveWorldSizeDivisibleBy,
    MaxActiveWorldSize,
    RankAssignment,
    ShiftRanks,
)
from hyperpar.restart.current_attempt import current_state
from hyperpar.restart.heartbeat import ping
from hyperpar.restart.policy import Compose, Initialize, RestartAbort, RetryController
from hyperpar.restart.state import FrozenState, Mode, Restart
from hyperpar.restart.wrapper import Wrapper

__all__ = [
    "ActivateAllRanks",
    "ActiveWorldSizeDivisibleBy",
    "Compose",
    "FrozenState",
    "Initialize",
    "MaxActiveWorldSize",
    "Mode",
    "RankAssignment",
    "Restart",
    "RestartAbort",
    "RetryController",
    "ShiftRanks",
    "Wrapper",
    "current_state",
    "ping",
]
