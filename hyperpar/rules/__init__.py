"""Rules say how a program's tensors relate to the stored ones. The same rules serve saving and loading.

The rule classes are public; the other names are for hyperpar itself.
"""

from hyperpar.rules.arranging import Cast, Pad, Reshape, Transpose
from hyperpar.rules.base import Rule
from hyperpar.rules.joining import Fuse, Stack
from hyperpar.rules.merging import Merge
from hyperpar.rules.parsing import Rules as Rules
from hyperpar.rules.parsing import RulesLike as RulesLike
from hyperpar.rules.parsing import as_rules as as_rules
from hyperpar.rules.renaming import Offset, Rename
from hyperpar.rules.splitting import Flat, Interleave, Split, Unstack

__all__ = [
    "Cast",
    "Flat",
    "Fuse",
    "Interleave",
    "Merge",
    "Offset",
    "Pad",
    "Rename",
    "Reshape",
    "Rule",
    "Split",
    "Stack",
    "Transpose",
    "Unstack",
]
