"""Stop a training job anywhere, resume it anywhere."""

from hyperpar.errors import HyperparError
from hyperpar.groups import ProcessGroupConfig, ProcessGroupNode
from hyperpar.platform import Sharded, get_platform, init

__all__ = ["HyperparError", "ProcessGroupConfig", "ProcessGroupNode", "Sharded", "get_platform", "init"]
