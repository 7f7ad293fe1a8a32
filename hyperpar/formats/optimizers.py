"""How a format tells a load which of its entries are an optimizer's, and what hyperpar calls them.

A *convention* is one tool's way of naming an optimizer's entries. Each lives with that tool's format. A checkpoint's
metadata lists the conventions that it may follow.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.layout import Shape
from hyperpar.platform.optimizers import OptimizerView
from hyperpar.rules import Rules
from hyperpar.rules.mapping import apply_rules, value_leaf
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import RECORD, OptimizerRecord
from hyperpar.state.optimizers.sites import OptimizerSite

TORCH = "torch"
OPTAX = "optax"
MINDSPORE = "mindspore"
DEEPSPEED = "deepspeed"
"""The optimizer has hyperpar's names, but its records lack the frozen parameters, and may lack the settings."""
TRAINER = "trainer"
"""It goes with `TORCH`, and says that positions follow the model's order, as those of transformers' Trainer do."""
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
    state_tensors: Collection[str]
    """The names of the state's tensors, in its own order."""

    def stored_name(self, key: str, parameter: str) -> str:
        """What hyperpar would have called a slot of a parameter, both as they are stored."""
        return f"{self.prefix}{key}.{parameter}"

    def parameters_by_group(self) -> list[list[str]]:
        """The names that the rules give the optimizer's parameters, in its own order."""
        groups: dict[int, list[str]] = {}
        for state, places in zip(self.site.view.parameters, self.site.places, strict=True):
            groups.setdefault(state.group, []).extend(self._as_stored(places[0]))
        return list(groups.values())

    def parameters_in_model_order(self) -> dict[str, Shape]:
        """The names and shapes that the rules give the optimizer's parameters, in the order that the state has them."""
        positions = {name: position for position, name in enumerate(self.state_tensors)}

        def first_position(places: Sequence[Place]) -> int:
            return min(positions.get(place.model_prefix + place.name, len(positions)) for place in places)

        shapes: dict[str, Shape] = {}
        for places in sorted(self.site.places, key=first_position):
            shapes |= self._as_stored(places[0])
        return shapes

    def read_count(self, name: str) -> int:
        """A counter, which may be stored as a plain value or as a tensor."""
        values = self.reader.metadata.values
        return int(values[name] if name in values else read_tensor(self.reader, name).max())

    def _as_stored(self, place: Place) -> dict[str, Shape]:
        """A rule may make several stored tensors of one parameter."""
        record = value_leaf(self.site.leaf_name(RECORD, place), place.link(self.site.prefix(RECORD)))
        stored_prefix = self.stored_name(RECORD, "")
        stored = apply_rules([record], self.rules).leaves
        return {leaf.name.removeprefix(stored_prefix): leaf.shape or () for leaf in stored}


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
