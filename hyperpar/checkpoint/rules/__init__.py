"""Rules say how a program's tensors relate to the stored ones. The same rules serve saving and loading.

The rule classes are public; the other names are for hyperpar itself.
"""

from hyperpar.checkpoint.rules.arranging import Cast, Pad, Transpose
from hyperpar.checkpoint.rules.base import Rule
from hyperpar.checkpoint.rules.joining import Fuse, Stack
from hyperpar.checkpoint.rules.mapping import idle_rule_notes as idle_rule_notes
from hyperpar.checkpoint.rules.merging import Merge
from hyperpar.checkpoint.rules.naming import Offset, Rename
from hyperpar.checkpoint.rules.reading import Rules as Rules
from hyperpar.checkpoint.rules.reading import RulesLike as RulesLike
from hyperpar.checkpoint.rules.reading import as_rules as as_rules
from hyperpar.checkpoint.rules.splitting import Flat, Interleave, Split, Unstack
from hyperpar.checkpoint.rules.stored import StoredState as StoredState
from hyperpar.checkpoint.rules.stored import stored_state as stored_state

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
