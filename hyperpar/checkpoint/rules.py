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
    Reshape,
    Rule,
    Split,
    Stack,
    Transpose,
    Unstack,
)
from hyperpar.rules.providers import Proposal, RuleProvider, RuleRequest, TensorSource, Trial

__all__ = [
    "Cast",
    "Flat",
    "Fuse",
    "Interleave",
    "Merge",
    "Offset",
    "Pad",
    "Proposal",
    "Rename",
    "Reshape",
    "Rule",
    "RuleProvider",
    "RuleRequest",
    "Split",
    "Stack",
    "TensorSource",
    "Transpose",
    "Trial",
    "Unstack",
]
