"""Looks up what a checkpoint holds for a parameter."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hyperpar.checkpoint.names import match_unwrapped
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.optimizers.leaves import Site
from hyperpar.checkpoint.state.optimizers.naming import Place
from hyperpar.checkpoint.state.optimizers.record import RECORD, Record, parse_record


class Found(NamedTuple):
    place: Place
    record: Record | None


class StoredOptimizer:
    def __init__(self, site: Site, source: Source) -> None:
        self.source, self._site = source, site
        self._records: dict[str, Record] = {}

    def find(self, places: Sequence[Place]) -> Found:
        """A tied parameter's state may be stored under any of its names."""
        for place in places:
            if (name := self.name_of(RECORD, place)) is not None:
                text: Any = self.source.values.get(name)
                if not isinstance(text, str) or text not in self._records:
                    record = parse_record(text, name)
                    self._records[text] = record
                return Found(place, self._records[text])
        return Found(places[0], None)

    def name_of(self, slot: str, place: Place) -> str | None:
        """The stored name behind a leaf, if there is one."""
        if self._has(name := self._site.prefix(slot) + place.name):
            return name
        record = self._site.prefix(RECORD) + place.name
        if not self._has(record) and record in self._unwrapped:
            stored = self._unwrapped[record].replace(f"{RECORD}.", f"{slot}.", 1)
            return stored if self._has(stored) else None
        return None

    def _has(self, name: str) -> bool:
        return name in self.source.tensors or name in self.source.values

    @cached_property
    def _unwrapped(self) -> dict[str, str]:
        wanted = [self._site.prefix(RECORD) + place.name for places in self._site.places for place in places]
        return match_unwrapped(wanted, [name for name in self.source.values if RECORD in name])
