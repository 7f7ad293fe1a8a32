"""Shows a checkpoint under the state's names, for the parts of a state that take their structure from what is stored.

Rules lead from the state's names to the stored ones, and cannot be run backwards. So this guesses names that the state
may come to have, runs the rules on them, and keeps the guesses that lead to stored names.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from hyperpar.metadata import Metadata, StoredTensor, enclosing_names, renamed
from hyperpar.rules import Rules
from hyperpar.rules.mapping import Target, apply_rules, name_leaf, targets_by_state_name, unmapped_leaves, value_leaf
from hyperpar.rules.routes import MappedLeaf
from hyperpar.state.leaves import Leaves


class Translation(NamedTuple):
    metadata: Metadata
    """The checkpoint under the state's names, and with the state's shapes."""
    stored_names: Mapping[str, str]
    """For each of those names, the first stored leaf behind it."""


def translate(metadata: Metadata, outline: Leaves, rules: Rules) -> Translation:
    """Translates the metadata.

    Args:
        metadata: The checkpoint as it is stored.
        outline: The leaves that the state has so far.
        rules: How the state's leaves relate to the stored ones.
    """
    stored_order = [*metadata.values, *metadata.tensors]
    targets = _Guesser(outline, stored_order, rules).first_targets()
    positions = {name: position for position, name in enumerate(stored_order)}
    names = sorted(targets, key=lambda name: positions[targets[name].leaf.name])
    stored_names = {name: targets[name].leaf.name for name in names}

    origins = {}
    for name, stored_name in stored_names.items():
        # A plain value only holds the place of a stored tensor, and cannot say how to make one.
        is_own_leaf = name in outline.tensors or (name in outline.values and stored_name not in metadata.tensors)
        origin = outline.origins.get(name) if is_own_leaf and name != stored_name else metadata.origins.get(stored_name)
        if origin is not None:
            origins[name] = origin
    translated = renamed(metadata, stored_names)
    tensors = {name: _before_rules(stored, targets[name]) for name, stored in translated.tensors.items()}
    # Names that a rule puts into different parts of one stored tensor are not tied.
    ties = {
        alias: name
        for alias, name in translated.ties.items()
        if targets[alias].route.transforms == targets[name].route.transforms
    }
    return Translation(replace(translated, tensors=tensors, ties=ties, origins=origins), stored_names)


class _Guesser:
    def __init__(self, outline: Leaves, stored_names: Iterable[str], rules: Rules) -> None:
        self._outline = outline
        self._rules = rules
        self._unclaimed = dict.fromkeys(stored_names)
        self._first_targets: dict[str, Target] = {}

        leaf_names = [*outline.tensors, *outline.values, *outline.per_rank]
        places = dict.fromkeys(place for name in leaf_names for place in enclosing_names(name))
        self._places_by_stored_name: dict[str, list[str]] = {}
        for leaf in apply_rules(map(name_leaf, places), rules).leaves:
            self._places_by_stored_name.setdefault(leaf.name, []).append(leaf.routes[0].state_name)

    def first_targets(self) -> dict[str, Target]:
        """Surer guesses go first, since each stored leaf is claimed once."""
        self._claim(unmapped_leaves(self._outline))
        self._claim(self._possible_slots())
        possible_names = dict.fromkeys(name for stored in self._unclaimed for name in self._possible_names(stored))
        self._claim(map(name_leaf, possible_names))
        return self._first_targets

    def _claim(self, guesses: Iterable[MappedLeaf]) -> None:
        claimed = set()
        for name, targets in targets_by_state_name(apply_rules(guesses, self._rules).leaves).items():
            stored_names = {target.leaf.name for target in targets}
            if name not in self._first_targets and stored_names <= self._unclaimed.keys():
                self._first_targets[name] = targets[0]
                claimed |= stored_names
        self._unclaimed = {name: None for name in self._unclaimed if name not in claimed}

    def _possible_names(self, stored_name: str) -> Iterator[str]:
        """If a place of the state is stored as something that encloses this name, the name may lie in that place."""
        for stored_place in enclosing_names(stored_name):
            rest = _below(stored_place, stored_name)
            for place in self._places_by_stored_name.get(stored_place, ()):
                yield f"{place}.{rest}" if place and rest else place or rest

    def _possible_slots(self) -> Iterator[MappedLeaf]:
        """A fresh optimizer has no slots yet, so any slot that is stored may be there for any of its parameters."""
        # In these links, the prefix is the optimizer's name, without a slot's key.
        parameters = dict.fromkeys(
            link._replace(prefix=_parent(link.prefix.removesuffix("."))) for link in self._outline.links.values()
        )
        if not parameters:
            return
        keys_by_optimizer: dict[str, dict[str, None]] = {link.prefix: {} for link in parameters}
        for stored_name in self._unclaimed:
            for stored_place in enclosing_names(_parent(stored_name)):
                for place in self._places_by_stored_name.get(stored_place, ()):
                    if place in keys_by_optimizer:
                        key = _below(stored_place, stored_name).partition(".")[0]
                        keys_by_optimizer[place][key] = None

        for link in parameters:
            for key in keys_by_optimizer[link.prefix]:
                prefix = f"{link.prefix}.{key}.".removeprefix(".")
                yield value_leaf(prefix + link.parameter, link._replace(prefix=prefix))


def _before_rules(stored: StoredTensor, target: Target) -> StoredTensor:
    is_rearranged = bool(target.route.transforms) and stored.shape == target.leaf.shape
    return StoredTensor(target.route.shape, stored.dtype) if is_rearranged else stored


def _below(place: str, name: str) -> str:
    return name[len(place) :].removeprefix(".") if place else name


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
