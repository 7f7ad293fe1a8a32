"""A checkpoint under the program's names, for the parts of a state that take their structure from what is stored."""

from collections.abc import Iterable, Iterator

from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.checkpoint.state.builds import Build
from hyperpar.checkpoint.state.flatten import FlatState, Path
from hyperpar.checkpoint.state.optimizers import leaves
from hyperpar.checkpoint.state.optimizers.leaves import Site
from hyperpar.checkpoint.state.optimizers.record import RECORD
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.rules import Rules
from hyperpar.rules.mapping import (
    Target,
    apply_rules,
    name_leaf,
    program_leaves,
    targets_by_origin,
    value_leaf,
)
from hyperpar.rules.routes import MappedLeaf


def as_seen_by(state: object, source: Source, rules: Rules) -> Source:
    if not rules:
        return source
    flat = _Outline()
    flat.flatten(state)
    return _Translated(source, _Translator(flat, source, rules).targets(), flat)


class _Outline(FlatState):
    """Asks optimizers for names only, since the target of a load may have no data."""

    def _optimizer_leaves(self, site: Site, path: Path) -> Build:
        for state, places in zip(site.view.parameters, site.places, strict=True):
            own = [site.leaf(slot, places[0], value) for slot, value in state.slots.items()]
            for leaf in (*own, leaves.Leaf(RECORD, places[0], "value", "")):
                self._slot(site, leaf, path)
        return self._shared(site, path)


class _Translator:
    """Rules cannot be run backwards, so it guesses the program's names, and keeps those that lead to stored ones."""

    def __init__(self, flat: FlatState, source: Source, rules: Rules) -> None:
        self._flat, self._rules = flat, rules
        self._unclaimed = dict.fromkeys([*source.values, *source.tensors])
        self._found: dict[str, list[Target]] = {}
        names = [*flat.tensors, *flat.values, *flat.per_rank]
        places = dict.fromkeys(place for name in names for place in _places_around(name))
        self._places: dict[str, list[str]] = {}
        """Stored name -> the places in the state that go by it."""
        for leaf in apply_rules(map(name_leaf, places), rules)[0]:
            self._places.setdefault(leaf.name, []).append(leaf.routes[0].state_name)

    def targets(self) -> dict[str, list[Target]]:
        self._claim(program_leaves(self._flat))
        self._claim(self._optimizer_slots())
        self._claim(map(name_leaf, dict.fromkeys(guess for name in self._unclaimed for guess in self._guesses(name))))
        return self._found

    def _claim(self, guesses: Iterable[MappedLeaf]) -> None:
        claimed = set()
        for name, targets in targets_by_origin(apply_rules(guesses, self._rules)[0]).items():
            if name not in self._found and all(leaf.name in self._unclaimed for leaf, _ in targets):
                self._found[name] = targets
                claimed |= {leaf.name for leaf, _ in targets}
        self._unclaimed = {name: None for name in self._unclaimed if name not in claimed}

    def _guesses(self, stored: str) -> Iterator[str]:
        for place in _places_around(stored):
            rest = stored[len(place) :].removeprefix(".") if place else stored
            yield from (f"{own}.{rest}" if own and rest else own or rest for own in self._places.get(place, ()))

    def _optimizer_slots(self) -> Iterator[MappedLeaf]:
        """A fresh optimizer has no moments yet: any slot that is stored may be there for any of its parameters."""
        parameters = dict.fromkeys(
            link._replace(prefix=_parent(link.prefix.removesuffix("."))) for link in self._flat.links.values()
        )
        slots: dict[str, dict[str, None]] = {link.prefix: {} for link in parameters}
        for stored in self._unclaimed if slots else ():
            for place in _places_around(_parent(stored)):
                for own in self._places.get(place, ()):
                    if own in slots:
                        slots[own][stored[len(place) :].removeprefix(".").partition(".")[0]] = None
        for link in parameters:
            for slot in slots[link.prefix]:
                prefix = f"{link.prefix}.{slot}.".removeprefix(".")
                yield value_leaf(prefix + link.parameter, link._replace(prefix=prefix))


class _Translated(Source):
    """Describes every leaf. It can read only those that are merely renamed, as the records of a `PerRank` are."""

    def __init__(self, source: Source, found: dict[str, list[Target]], flat: FlatState) -> None:
        self._source, self.location, self.format, self.details = source, source.location, source.format, source.details
        self.step = source.step
        positions = {name: position for position, name in enumerate([*source.values, *source.tensors])}
        pairs = sorted(
            ((name, targets[0].leaf.name) for name, targets in found.items()), key=lambda pair: positions[pair[1]]
        )
        self._stored = dict(pairs)
        self.values = {name: source.values[stored] for name, stored in pairs if stored in source.values}
        self.per_rank = {name: source.per_rank[stored] for name, stored in pairs if stored in source.per_rank}
        self.tensors = {
            name: _unarranged(source.tensors[stored], found[name][0])
            for name, stored in pairs
            if stored in source.tensors
        }
        own = {*flat.tensors, *flat.values}
        self.origins = {
            name: origin
            for name, stored in pairs
            if (origin := flat.origins.get(name) if name != stored and name in own else source.origins.get(stored))
        }

    def read_into(self, name: str, box: Box, out: Array) -> None:
        self._source.read_into(self._stored[name], box, out)

    def parts(self, name: str) -> Iterable[Part]:
        return self._source.parts(self._stored[name])

    def find_damage(self) -> Iterator[str]:
        return self._source.find_damage()

    def held_whole_by_all(self, name: str) -> bool:
        return self._source.held_whole_by_all(self._stored[name])


def _unarranged(stored: StoredTensor, target: Target) -> StoredTensor:
    is_rearranged = target.route.transforms and stored.shape == target.leaf.shape
    return StoredTensor(target.route.shape, stored.dtype) if is_rearranged else stored


def _places_around(name: str) -> Iterator[str]:
    """`a.b`, `a`, and the empty name of the whole state."""
    while name:
        yield name
        name = _parent(name)
    yield ""


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
