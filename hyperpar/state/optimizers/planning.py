"""Decides which slots an optimizer takes from a checkpoint. It changes nothing, and reads no data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyperpar.errors import MismatchError
from hyperpar.metadata import Metadata
from hyperpar.platform import Kept
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM
from hyperpar.state.names import NamePredicate
from hyperpar.state.optimizers.comparing import differences
from hyperpar.state.optimizers.extras import key_of, named_extras, saved_names
from hyperpar.state.optimizers.lazy_slots import SlotMaker
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, SHARED, STEP, Form, OptimizerRecord, decode_each
from hyperpar.state.optimizers.sites import OptimizerSite, Slot
from hyperpar.state.optimizers.stored import StoredOptimizer
from hyperpar.state.stored_structure import StoredStructure

_NOT_STORED = "the checkpoint has nothing for this part of the optimizer, so it is as it was"


@dataclass(frozen=True)
class ParameterPlan:
    """One parameter's part in a load."""

    place: Place
    group: int
    record: OptimizerRecord | None
    loads_record: bool
    """False if there is no record, or if the load ignores it."""
    slots: Sequence[Slot]
    is_blank: bool
    """Whether the checkpoint says that the parameter has no state."""
    master_copy: Slot | None
    """The tensor that the optimizer updates, if the checkpoint stores that with the optimizer."""


@dataclass(frozen=True)
class OptimizerPlan:
    site: OptimizerSite
    parameters: Sequence[ParameterPlan]
    stored_kinds: frozenset[str]
    """The kinds of optimizer that the records name."""
    finds_slots: bool
    """Whether the checkpoint has any of the slots."""
    loads_slots: bool
    """False if it has none, or if the load ignores them all."""
    extras: Mapping[str, Any]
    """What to load the extras into, by their names within the optimizer's."""
    are_schedulers_regrouped: bool = False
    """Whether the state has its schedulers, and all their lists by group follow the parameters."""

    @property
    def is_same_kind(self) -> bool:
        return self.stored_kinds == {self.site.view.kind}

    def all_slots(self) -> list[Slot]:
        slots = [slot for parameter in self.parameters for slot in parameter.slots]
        return slots + [parameter.master_copy for parameter in self.parameters if parameter.master_copy is not None]

    def ignored_hyperparameters(self) -> dict[int, dict[str, Any]]:
        """By group, the stored hyperparameters of this kind of optimizer that the load was told to leave alone."""
        by_group = {}
        for parameter in self.parameters if self.is_same_kind else ():
            if parameter.record is not None and not parameter.loads_record and parameter.group not in by_group:
                by_group[parameter.group] = decode_each(parameter.record.hyperparameters)
        return by_group


def plan_optimizer(
    site: OptimizerSite, metadata: Metadata, structure: StoredStructure, ignore: NamePredicate
) -> OptimizerPlan:
    """Chooses each parameter's slots, and makes tensors for those that a fresh optimizer does not have yet.

    Raises:
        MismatchError: If the stored hyperparameters cannot be given to the optimizer's groups.
    """
    plan = _Planner(site, metadata, structure).plan(ignore)
    if plan.is_same_kind:
        _check_groups(plan)
    return plan


class _Planner:
    def __init__(self, site: OptimizerSite, metadata: Metadata, structure: StoredStructure) -> None:
        self._site = site
        self._metadata = metadata
        self._structure = structure
        self._stored = StoredOptimizer(site, metadata)
        self._slot_maker = SlotMaker(site, self._stored, metadata, structure)
        self._found = [self._stored.find(places) for places in site.places]
        kinds = {record.optimizer for _, record in self._found if record is not None}
        self._stored_kinds = frozenset(site.view.kind if kind in site.view.other_kinds else kind for kind in kinds)
        self._is_same_kind = self._stored_kinds == {site.view.kind}

    def plan(self, ignore: NamePredicate) -> OptimizerPlan:
        parameters = [self._parameter(position, ignore) for position in range(len(self._found))]
        finds_slots = any(self._finds_any(parameter.slots) for parameter in parameters)
        names = (self._site.leaf_name(slot.key, slot.place) for parameter in parameters for slot in parameter.slots)
        loads_slots = finds_slots and not all(map(ignore, names))
        extras = self._extras(ignore)
        return OptimizerPlan(self._site, parameters, self._stored_kinds, finds_slots, loads_slots, extras)

    def _extras(self, ignore: NamePredicate) -> dict[str, Any]:
        site = self._site
        own = named_extras(site.view)
        stored_names = self._stored_extras()
        if self._is_same_kind and not stored_names:
            # The optimizer was saved without its wrapper, or by a release that did not see what else it holds.
            return own | {name: Kept(own[name], _NOT_STORED) for name in saved_names(own)}

        own_values = {key_of(name): value for name, value in own.items()}
        stored = {name: own_values.get(key_of(name)) for name in stored_names}
        stored_keys = set(map(key_of, stored))
        extras = {name: value for name, value in own.items() if key_of(name) not in stored_keys}
        for name, value in stored.items():
            may_grow = site.view.takes_extra(key_of(name)) and not ignore(site.child_name(name))
            if key_of(name) in own_values or may_grow:
                extras[name] = value
        return extras

    def _stored_extras(self) -> Sequence[str]:
        if self._site.view.parameters or not self._site.view.extras:
            return next((record.extras for _, record in self._found if record is not None), [])
        # With no parameters of its own, all that is stored under the optimizer's name is an extra.
        stored = self._structure.under(self._site.name, with_tensors=True).children
        renamed = [f"{SHARED}.{key}" for key in stored.pop(SHARED).children] if SHARED in stored else []
        return [*map(str, stored), *renamed]

    def _parameter(self, position: int, ignore: NamePredicate) -> ParameterPlan:
        place, record = self._found[position]
        state = self._site.view.parameters[position]
        is_blank = not state.elsewhere and record is not None and not record.slots
        slots = []
        if not state.elsewhere and not is_blank:
            forms = self._forms(position, place, record)
            details = decode_each(record.details) if record is not None and self._is_same_kind else {}
            slots = [self._slot(position, key, form, place, details) for key, form in forms.items()]
        # Another tool's checkpoint has slots and no record. With neither, the record is what gets reported missing.
        if record is not None or not self._finds_any(slots):
            slots.append(Slot(RECORD, place, "value", ""))
        loads_record = record is not None and not ignore(self._site.leaf_name(RECORD, place))
        master_copy = self._master_copy(position, place, slots)
        return ParameterPlan(place, state.group, record, loads_record, slots, is_blank, master_copy)

    def _master_copy(self, position: int, place: Place, slots: Sequence[Slot]) -> Slot | None:
        """Every rank that has the parameter has a master copy of it, even if another rank holds the slots."""
        if not place.is_outside or any(slot.key == MASTER_COPY for slot in slots):
            return None
        return self._site.master_copy(position, place) if self._is_stored(MASTER_COPY, place) else None

    def _finds_any(self, slots: Sequence[Slot]) -> bool:
        return any(self._is_stored(slot.key, slot.place) for slot in slots)

    def _is_stored(self, key: str, place: Place) -> bool:
        return self._stored.stored_name(key, place) is not None

    def _forms(self, position: int, place: Place, record: OptimizerRecord | None) -> Mapping[str, Form]:
        view = self._site.view
        # A fresh lazy optimizer has no slots to go by, so a record of its own kind says which it will have.
        if view.lazy and not self._comes_from_another_kind(place):
            return {} if record is None else record.slots
        forms: dict[str, Form] = dict.fromkeys(view.needed_slots(position), "like_parameter")
        # Adam's moments mean nothing without their step count.
        needs_step = FIRST_MOMENT in forms and not self._is_same_kind
        if needs_step or self._is_stored(STEP, place):
            forms[STEP] = "value"
        return forms

    def _comes_from_another_kind(self, place: Place) -> bool:
        if self._stored_kinds:
            return not self._is_same_kind
        return self._is_stored(FIRST_MOMENT, place) or self._is_stored(MOMENTUM, place)

    def _slot(self, position: int, key: str, form: Form, place: Place, details: Mapping[str, Any]) -> Slot:
        site = self._site
        if key == STEP:
            return Slot(key, place, "value", 0)
        if site.view.lazy:
            slot = self._slot_maker.slot(position, key, form, place, details)
        else:
            slot = site.slot(key, place, site.view.parameters[position].slots[key])
        if slot.form == "nest":
            return slot._replace(nested_names=self._structure.names_under(site.leaf_name(key, place)))
        return slot


def _check_groups(plan: OptimizerPlan) -> None:
    """A group has one set of hyperparameters, so all its parameters must have been saved with the same."""
    view = plan.site.view
    remedy = f"keep this optimizer's with ignore={plan.site.prefix(RECORD).removesuffix('.')!r}"
    first_of_group: dict[int, tuple[Place, OptimizerRecord]] = {}
    for parameter in plan.parameters:
        record = parameter.record
        if record is None or not parameter.loads_record:
            continue
        first_place, first_record = first_of_group.setdefault(parameter.group, (parameter.place, record))
        expected = first_record.hyperparameters | first_record.counters
        found = record.hyperparameters | record.counters
        if found != expected:
            keys = sorted(key for key in expected | found if expected.get(key) != found.get(key))
            raise MismatchError(
                f"{first_place.name} and {parameter.place.name} are in one parameter group, but were saved with "
                f"different {', '.join(keys)}; put them in separate groups, or {remedy}"
            )

    if not view.fixed:
        return
    for group, (_, record) in first_of_group.items():
        differing = differences(decode_each(record.hyperparameters), view.hyperparameters(group))
        refused = [text for key, text in differing.items() if key in view.fixed]
        if refused:
            raise MismatchError(
                f"{'; '.join(refused)}, and {view.kind} cannot change that once it is built. Build it with the "
                f"stored value, or {remedy}"
            )
