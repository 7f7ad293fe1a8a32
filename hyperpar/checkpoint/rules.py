"""Rules say how a program's tensors relate to the stored ones. The same rules serve saving and loading."""

from hyperpar.rules import (
    Cast,
    Flat,
    Fuse,
    Interleave,
    Merge,
    Offset,
    Pad,
    Rename,
    Rule,
    Split,
    Stack,
    Transpose,
    Unstack,
)

__all__ = [
    "Cast",
    "Flat",
    "Fuse",
    "Interleave",
    "Merge",
    "Offset",
    "Pad",
    "Rename",
    "Rule",
    "Split",
    "Stack",
    "Transpose",
    "Unstack",
]
