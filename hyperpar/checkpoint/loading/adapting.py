"""Fits together a state and a checkpoint that another tool arranged differently, above all for optimizers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hyperpar.checkpoint.loading.request import LoadRequest
from hyperpar.errors import InvalidValueError
from hyperpar.formats.conventions import find_foreign_optimizer, identified_records, match_native_names
from hyperpar.formats.optimizers import OptimizerQuery
from hyperpar.formats.partial_records import completed_records
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import NATIVE_NAME
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import Metadata, renamed
from hyperpar.platform.optimizers import FIRST_MOMENT
from hyperpar.platform.registry import unwrap_name
from hyperpar.rules.mapping import apply_rules, map_leaves, name_leaf
from hyperpar.rules.routes import LeafKind
from hyperpar.state.capture import Captured, as_plain_optimizer, with_plain_optimizers
from hyperpar.state.leaves import Leaves, leaves_of
from hyperpar.state.nodes import PlainOptimizerNode
from hyperpar.state.optimizers.extras import saved_names
from hyperpar.state.optimizers.record import RECORD
from hyperpar.state.optimizers.sites import OptimizerSite
from hyperpar.state.paths import Position
from hyperpar.state.stored_structure import StoredStructure
from hyperpar.state.trees import tree_leaves


@dataclass(frozen=True)
class Adapted:
    state: Captured
    reader: Reader
    """The checkpoint under the names that the state will ask for."""
    original_names: Mapping[str, str] | None = None
    """For each of the reader's names, the checkpoint's own; None if nothing was changed."""
    consumed: frozenset[str] = frozenset()
    """The checkpoint's names that were turned into other leaves."""
    notes: Sequence[str] = field(default_factory=tuple)

    def originals(self, used: set[str]) -> set[str]:
        """The checkpoint's own names that a load uses if it uses these names of the reader."""
        if self.original_names is None:
            return used
        return {self.original_names[name] for name in used if name in self.original_names} | self.consumed


def adapt(request: LoadRequest) -> Adapted:
    """Adapts the state to the checkpoint where that is exact, and otherwise the checkpoint to the state."""
    state = request.state
    metadata = request.reader.metadata
    structure = StoredStructure(metadata)
    values, consumed = _open_lists_of_dicts(metadata, state.leaves)
    native = match_native_names(request.reader, state, request.options.rules)
    found = dict(native.optimizers)
    plain_optimizers = {}
    for site in state.sites.values():
        if site.name in found:
            continue
        query = _query(request, structure, site)
        if _is_stored_by_parameter(query):
            values |= completed_records(query, identified_records(query))
            continue
        if _takes_own_state_dict(query):
            continue
        plain = _as_stored(state, query)
        if plain is not None:
            plain_optimizers[site.name] = plain
            continue
        foreign = find_foreign_optimizer(query)
        if foreign is not None:
            found[site.name] = foreign

    slots = dict(native.moved)
    consumed.update(native.moved.values())
    notes = list(native.notes)
    for name, foreign in found.items():
        slots |= foreign.slots
        values |= foreign.values
        consumed.update(foreign.consumed)
        notes += [f"{name or 'the optimizer'}: {note}" for note in foreign.notes]

    state = with_plain_optimizers(state, plain_optimizers)
    if not slots and not values and not native.hidden:
        return Adapted(state, request.reader, notes=notes)
    # Whatever the state has a leaf of its own for stays visible too.
    replaced = (consumed | set(slots.values())) - {*state.leaves.tensors, *state.leaves.values}
    replaced.update(native.hidden)
    original_names = {name: name for name in metadata.names if name not in replaced} | slots
    shown = renamed(metadata, original_names)
    reader = RenamedReader(request.reader, original_names, replace(shown, values={**shown.values, **values}))
    return Adapted(state, reader, original_names, frozenset(consumed), notes)


def _open_lists_of_dicts(metadata: Metadata, leaves: Leaves) -> tuple[dict[str, Any], set[str]]:
    """A list of `state_dict`s without tensors is stored as one value, but the state may hold their objects.

    Returns:
        The values within such lists, by name, and the names of the lists.
    """
    values: dict[str, Any] = {}
    list_names = set()
    for name, stored in metadata.values.items():
        if _is_list_of_dicts(stored) and any(own.startswith(f"{name}.") for own in leaves.values):
            list_names.add(name)
            items = {f"{name}.{index}": item for index, item in enumerate(stored)}
            values |= {position.name: value for position, value in tree_leaves(items, Position())}
    return values, list_names


def _is_list_of_dicts(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(isinstance(item, dict) for item in value)


def _query(request: LoadRequest, structure: StoredStructure, site: OptimizerSite) -> OptimizerQuery:
    rules = request.options.rules
    stored_name = apply_rules([name_leaf(site.name)], rules).leaves[0].name if site.name else ""
    prefix = f"{stored_name}." if stored_name else ""
    # A state may have an optimizer for each parameter, so this must not go through all the stored names.
    names = structure.names_under(stored_name)
    names.sort(key=lambda name: name in request.reader.metadata.values)  # tensors first, as in the metadata
    is_only_optimizer = len(request.state.sites) == 1
    return OptimizerQuery(request.reader, site, rules, prefix, names, is_only_optimizer, request.state.leaves.tensors)


def _is_stored_by_parameter(query: OptimizerQuery) -> bool:
    """Whether the checkpoint has hyperpar's own names for this optimizer. An export may have dropped the records."""
    own_prefixes = (query.stored_name(RECORD, ""), query.stored_name(FIRST_MOMENT, ""))
    return any(name.startswith(own_prefixes) for name in query.names)


def _takes_own_state_dict(query: OptimizerQuery) -> bool:
    """Whether an optimizer that has a `state_dict` of its own is better served by that than by a convention."""
    view = query.site.view
    if not view.has_own_state_dict:
        return False
    if saved_names(view.extras) or not view.parameters:  # no convention knows what else it holds
        return True
    # A fresh `state_dict` has no tensors to say how a sharded one is to be cut.
    metadata = query.reader.metadata
    return metadata.format == NATIVE_NAME and metadata.sharded.isdisjoint(query.names)


def _as_stored(state: Captured, query: OptimizerQuery) -> PlainOptimizerNode | None:
    """The optimizer as a plain container, if the checkpoint has all its tensors that way. Then nothing is lost."""
    if query.site.view.lazy or not query.names:  # a lazy optimizer may not have its tensors yet
        return None
    plain = as_plain_optimizer(state, query.site.name)
    if plain is None:
        return None
    try:
        mapped = map_leaves(leaves_of(plain), query.rules).leaves
    except InvalidValueError:
        return None
    wanted = _unwrapped(leaf.name for leaf in mapped if leaf.kind is not LeafKind.VALUE)
    return plain if wanted and wanted <= _unwrapped(query.names) else None


def _unwrapped(names: Iterable[str]) -> set[str]:
    return {unwrap_name(name) for name in names}
