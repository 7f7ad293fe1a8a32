"""Whether a training run fits, how fast it goes, and which layout is best. Needs no framework."""

from hyperpar.planner.catalog import Catalog
from hyperpar.planner.cost.blocks import BlockCost
from hyperpar.planner.estimating import Estimate, estimate
from hyperpar.planner.flags import launch_flags
from hyperpar.planner.hardware import Hardware
from hyperpar.planner.live import describe_model
from hyperpar.planner.model import Model, Module
from hyperpar.planner.parsers import read_config
from hyperpar.planner.parsers.documents import Config, Parser
from hyperpar.planner.run import Run
from hyperpar.planner.search import Plans, plan

__all__ = [
    "BlockCost",
    "Catalog",
    "Config",
    "Estimate",
    "Hardware",
    "Model",
    "Module",
    "Parser",
    "Plans",
    "Run",
    "describe_model",
    "estimate",
    "launch_flags",
    "plan",
    "read_config",
]
