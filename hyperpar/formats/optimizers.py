"""How a format tells a load which of its entries are an optimizer's, and what hyperpar calls them.

A *convention* is one tool's way of naming an optimizer's entries. Each lives with that tool's format. A checkpoint's
metadata lists the conventions that it may follow.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.platform.optimizers import OptimizerView
from hyperpar.rules import Rules
from hyperpar.rules.mapping import apply_rules, value_leaf
from hyperpar.state.optimizers.record import RECORD, OptimizerRecord
from hyperpar.state.optimizers.sites import OptimizerSite

TORCH = "torch"
OPTAX = "optax"
MINDSPORE = "mindspore"
DEEPSPEED = "deepspeed"
"""The optimizer has hyperpar's names, but its records lack the frozen parameters, and may lack the settings."""
ALL_CONVENTIONS = (TORCH, OPTAX, MINDSPORE)
"""For formats that may hold any tool's names, as all those do that `convert` writes, since it keeps the names.

Each convention is narrow enough to be tried on any checkpoint.
"""


@dataclass(frozen=True)
class OptimizerQuery:
    """Asks what a checkpoint holds for one optimizer of the state."""

    reader: Reader
    site: OptimizerSite
    rules: Rules
    prefix: str
    """The optimizer's name as the rules have it, with a dot; empty if the optimizer is the whole state."""
    names: Sequence[str]
    """The stored names that start with the prefix."""
    is_only_optimizer: bool

    def stored_name(self, key: str, parameter: str) -> str:
        """What hyperpar would have called a slot of a parameter, both as they are stored."""
        return f"{self.prefix}{key}.{parameter}"

    def parameters_by_group(self) -> list[list[str]]:
        """The names that the rules give the optimizer's parameters, in its own order."""
        site = self.site
        stored_prefix = self.stored_name(RECORD, "")
        groups: dict[int, list[str]] = {}
        for state, places in zip(site.view.parameters, site.places, strict=True):
            record = value_leaf(site.leaf_name(RECORD, places[0]), places[0].link(site.prefix(RECORD)))
            stored = apply_rules([record], self.rules).leaves
            groups.setdefault(state.group, []).extend(leaf.name.removeprefix(stored_prefix) for leaf in stored)
        return list(groups.values())

    def read_count(self, name: str) -> int:
        """A counter, which may be stored as a plain value or as a tensor."""
        values = self.reader.metadata.values
        return int(values[name] if name in values else read_tensor(self.reader, name).max())


@dataclass(frozen=True)
class ForeignOptimizer:
    """Another tool's entries for one optimizer, in hyperpar's terms."""

    slots: Mapping[str, str]
    """For each slot under hyperpar's name, the stored name."""
    values: Mapping[str, Any]
    """The records and step counts that hyperpar would have stored."""
    consumed: Collection[str]
    """The stored names that those values stand for."""
    notes: Sequence[str] = ()
    """What does not carry over, for the load's report."""


Convention = Callable[[OptimizerQuery], ForeignOptimizer | None]
"""Returns None if the checkpoint does not hold the optimizer in that tool's way."""

Identification = Callable[[OptimizerRecord, OptimizerView], OptimizerRecord | None]
"""Few tools store an optimizer's class, so the records that their formats show cannot name it.

This takes such a record and the optimizer being loaded. If they are of one kind, it returns the record as that
optimizer would have written it. Otherwise, and for any other record, it returns None.
"""
