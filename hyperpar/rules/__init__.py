"""Rules say how a program's tensors relate to the stored ones. The same rules serve saving and loading.

The rule classes are public; the other names are for hyperpar itself.
"""

from hyperpar.rules.arranging import Cast, Pad, Transpose
from hyperpar.rules.base import Rule
from hyperpar.rules.joining import Fuse, Stack
from hyperpar.rules.mapping import idle_rule_notes as idle_rule_notes
from hyperpar.rules.merging import Merge
from hyperpar.rules.parsing import Rules as Rules
from hyperpar.rules.parsing import RulesLike as RulesLike
from hyperpar.rules.parsing import as_rules as as_rules
from hyperpar.rules.renaming import Offset, Rename
from hyperpar.rules.splitting import Flat, Interleave, Split, Unstack
from hyperpar.rules.stored import StoredState as StoredState
from hyperpar.rules.stored import stored_state as stored_state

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
