"""The hooks through which plugins extend hyperpar, and the code that calls them."""

from hyperpar.hooks.specs import hookimpl

__all__ = ["hookimpl"]
