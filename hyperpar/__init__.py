"""Stop a training job anywhere, resume it anywhere."""

from hyperpar.checkpoint.api import load, read, save, save_async
from hyperpar.checkpoint.run.checkpointer import Checkpointer
from hyperpar.checkpoint.run.resuming import StartingPoint
from hyperpar.checkpoint.state.per_rank import PerRank
from hyperpar.errors import HyperparError
from hyperpar.groups import ProcessGroupConfig, ProcessGroupNode
from hyperpar.layout.files import combine_layout, load_layout, save_layout
from hyperpar.platform import Sharded, get_platform, init
from hyperpar.platform.layouts import get_current_layout, get_global_layout

__all__ = [
    "Checkpointer",
    "HyperparError",
    "PerRank",
    "ProcessGroupConfig",
    "ProcessGroupNode",
    "Sharded",
    "StartingPoint",
    "combine_layout",
    "get_current_layout",
    "get_global_layout",
    "get_platform",
    "init",
    "load",
    "load_layout",
    "read",
    "save",
    "save_async",
    "save_layout",
]
