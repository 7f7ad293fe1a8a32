"""Looks up what a checkpoint holds for an optimizer's parameters."""

from collections.abc import Sequence
from functools import cached_property

from hyperpar.metadata import Metadata
from hyperpar.platform.optimizers import FIRST_MOMENT
from hyperpar.state.names import match_unwrapped
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import RECORD, OptimizerRecord, parse_record
from hyperpar.state.optimizers.sites import OptimizerSite


def is_stored_by_parameter(site: OptimizerSite, stored_names: Sequence[str]) -> bool:
    """Whether the names that are stored under an optimizer's are hyperpar's own. An export may lack the records."""
    if not site.view.parameters:  # all its state is in inner optimizers
        return any(f".{RECORD}." in name for name in stored_names)
    own_prefixes = (site.prefix(RECORD), site.prefix(FIRST_MOMENT))
    return any(name.startswith(own_prefixes) for name in stored_names)


class StoredOptimizer:
    def __init__(self, site: OptimizerSite, metadata: Metadata) -> None:
        self._site = site
        self._metadata = metadata
        self._records_by_text: dict[str, OptimizerRecord] = {}

    def find(self, places: Sequence[Place]) -> tuple[Place, OptimizerRecord | None]:
        """A parameter's record, and the place whose name it is stored under. A tied parameter has several."""
        for place in map(_with_model_key, places) if self._has_model_keys else places:
            name = self.stored_name(RECORD, place)
            if name is not None:
                return place, self._record(name)
        return places[0], None

    def stored_name(self, key: str, place: Place) -> str | None:
        """The name under which a slot is stored, if it is. It may have a wrapper's prefix."""
        name = self._site.leaf_name(key, place)
        if name in self._metadata:
            return name
        record_name = self._site.leaf_name(RECORD, place)
        if record_name in self._metadata or record_name not in self._wrapped_records:
            return None
        wrapped = self._wrapped_records[record_name].replace(f"{RECORD}.", f"{key}.", 1)
        return wrapped if wrapped in self._metadata else None

    def _record(self, name: str) -> OptimizerRecord:
        text = self._metadata.values.get(name)
        if not isinstance(text, str):
            return parse_record(text, name)  # which raises
        if text not in self._records_by_text:
            self._records_by_text[text] = parse_record(text, name)
        return self._records_by_text[text]

    @cached_property
    def _has_model_keys(self) -> bool:
        """Whether the slots' names keep the model's key. They do if a wrapper's name was left out in its place."""
        places = self._all_places()
        return not self._finds_any(places) and self._finds_any(list(map(_with_model_key, places)))

    @cached_property
    def _wrapped_records(self) -> dict[str, str]:
        places = self._all_places()
        return self._match_records(list(map(_with_model_key, places)) if self._has_model_keys else places)

    def _all_places(self) -> list[Place]:
        return [place for places in self._site.places for place in places]

    def _finds_any(self, places: Sequence[Place]) -> bool:
        has_exact_name = any(self._site.leaf_name(RECORD, place) in self._metadata for place in places)
        return has_exact_name or bool(self._match_records(places))

    def _match_records(self, places: Sequence[Place]) -> dict[str, str]:
        wanted = [self._site.leaf_name(RECORD, place) for place in places]
        return match_unwrapped(wanted, [name for name in self._metadata.values if RECORD in name])


def _with_model_key(place: Place) -> Place:
    """The same place, with the last part of the model's prefix moved into the parameter's name."""
    if not place.model_prefix:
        return place
    outer, dot, key = place.model_prefix.removesuffix(".").rpartition(".")
    return place._replace(model_prefix=outer + dot, name=f"{key}.{place.name}")
