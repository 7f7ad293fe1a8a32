"""Index arithmetic: which part of a tensor is where."""

from hyperpar.layout.box import Box, Shape
from hyperpar.layout.mesh import MeshLayout

__all__ = ["Box", "MeshLayout", "Shape"]
