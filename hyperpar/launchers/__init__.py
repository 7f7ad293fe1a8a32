"""Launchers: how a process learns its place in a job from its environment variables."""

from hyperpar.launchers.detection import detect_launch
from hyperpar.launchers.environment import Environment
from hyperpar.launchers.launch import Launch, Launcher

__all__ = ["Environment", "Launch", "Launcher", "detect_launch"]
