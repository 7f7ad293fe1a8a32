"""Makes the slots to load into, for an optimizer that would make its own only at its first update."""

from collections.abc import Mapping
from typing import Any

from hyperpar.metadata import Metadata
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import Form
from hyperpar.state.optimizers.sites import OptimizerSite, Slot
from hyperpar.state.optimizers.stored import StoredOptimizer
from hyperpar.state.paths import key_text
from hyperpar.state.stored_structure import StoredNode, StoredStructure
from hyperpar.state.trees import as_sequence


class SlotMaker:
    def __init__(
        self, site: OptimizerSite, stored: StoredOptimizer, metadata: Metadata, structure: StoredStructure
    ) -> None:
        self._site = site
        self._stored = stored
        self._metadata = metadata
        self._structure = structure

    def slot(self, position: int, key: str, form: Form, place: Place, details: Mapping[str, Any]) -> Slot:
        """A slot of the stored form. `details` are those of the parameter's record, if it is of the same kind."""
        if form == "value":
            return Slot(key, place, form, None)
        if form == "nest":
            return Slot(key, place, form, self._nest(position, key, place, details))

        site = self._site
        stored = self._metadata.tensors.get(self._stored.stored_name(key, place) or "")
        if stored is None and form == "tensor":
            return Slot(key, place, "value", None)  # to be reported as missing
        own_slots = site.view.parameters[position].slots
        if form == "like_parameter" and key in own_slots:
            reused = site.slot(key, place, own_slots[key])
            if reused.form == form:
                return reused

        parts = {} if stored is None else site.view.new_parts(position, key, {"": stored}, details)
        if parts:
            return site.slot(key, place, parts[""])
        if stored is None or form == "like_parameter":
            return site.slot(key, place, site.view.new_slot(position, None, None))
        shape = None if stored.shape == place.shape else stored.shape
        return site.slot(key, place, site.view.new_slot(position, shape, stored.dtype))

    def _nest(self, position: int, key: str, place: Place, details: Mapping[str, Any]) -> Any:
        name = self._site.leaf_name(key, place)
        tensors = self._metadata.tensors
        inner_names = [inner for inner in self._structure.names_under(name) if inner in tensors]
        stored = {inner.removeprefix(f"{name}."): tensors[inner] for inner in inner_names}
        parts = self._site.view.new_parts(position, key, stored, details)
        return _around(parts, self._structure.under(name, with_tensors=True), "") if parts else None


def _around(parts: Mapping[str, Any], stored: StoredNode, path: str) -> Any:
    """The stored containers that lead to these tensors. Every other place is None, for the load to fill."""
    if path in parts:
        return parts[path]
    prefix = f"{path}." if path else ""
    if not any(part.startswith(prefix) for part in parts):
        return None
    children = {key: _around(parts, child, prefix + key_text(key)) for key, child in stored.children.items()}
    sequence = None if stored.kind == "dict" else as_sequence(stored.kind, children)
    return children if sequence is None else sequence
