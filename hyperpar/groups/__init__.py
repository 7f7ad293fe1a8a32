"""Rank arithmetic: which processes form which groups."""

from hyperpar.groups.config import ProcessGroupConfig
from hyperpar.groups.node import ProcessGroupNode

__all__ = ["ProcessGroupConfig", "ProcessGroupNode"]
