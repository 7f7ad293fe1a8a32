"""Another import path for a function of `hyperpar_gloo`, which some plugins use. Nothing in hyperpar imports it."""

from hyperpar_gloo import break_connections

__all__ = ["break_connections"]
