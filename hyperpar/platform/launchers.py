"""Another import path for two names of `hyperpar.launchers`, which some plugins use."""

from hyperpar.launchers import Launch, detect_launch

__all__ = ["Launch", "detect_launch"]
