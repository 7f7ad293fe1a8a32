"""Decides which slots an optimizer takes from a checkpoint. It changes nothing, and reads no data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hyperpar.errors import MismatchError
from hyperpar.metadata import Metadata
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM
from hyperpar.state.names import NamePredicate
from hyperpar.state.optimizers.comparing import differences
from hyperpar.state.optimizers.places import Place
from hyperpar.state.optimizers.record import RECORD, STEP, Form, OptimizerRecord, decode_each
from hyperpar.state.optimizers.sites import OptimizerSite, Slot
from hyperpar.state.optimizers.stored import StoredOptimizer
from hyperpar.state.stored_structure import StoredStructure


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


@dataclass(frozen=True)
class OptimizerPlan:
    site: OptimizerSite
    parameters: Sequence[ParameterPlan]
    stored_kinds: frozenset[str]
    """The kinds of optimizer that the records name."""
    finds_slots: bool
    """Whether the checkpoint has any of the slots."""

    @property
    def is_same_kind(self) -> bool:
        return self.stored_kinds == {self.site.view.kind}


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
        self._found = [self._stored.find(places) for places in site.places]
        self._stored_kinds = frozenset(record.optimizer for _, record in self._found if record is not None)
        self._is_same_kind = self._stored_kinds == {site.view.kind}

    def plan(self, ignore: NamePredicate) -> OptimizerPlan:
        parameters = [self._parameter(position, ignore) for position in range(len(self._found))]
        finds_slots = any(self._finds_any(parameter.slots) for parameter in parameters)
        return OptimizerPlan(self._site, parameters, self._stored_kinds, finds_slots)

    def _parameter(self, position: int, ignore: NamePredicate) -> ParameterPlan:
        place, record = self._found[position]
        state = self._site.view.parameters[position]
        is_blank = not state.elsewhere and record is not None and not record.slots
        slots = []
        if not state.elsewhere and not is_blank:
            forms = self._forms(position, place, record)
            slots = [self._slot(position, key, form, place) for key, form in forms.items()]
        # Another tool's checkpoint has slots and no record. With neither, the record is what gets reported missing.
        if record is not None or not self._finds_any(slots):
            slots.append(Slot(RECORD, place, "value", ""))
        loads_record = record is not None and not ignore(self._site.leaf_name(RECORD, place))
        return ParameterPlan(place, state.group, record, loads_record, slots, is_blank)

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

    def _slot(self, position: int, key: str, form: Form, place: Place) -> Slot:
        site = self._site
        if key == STEP:
            return Slot(key, place, "value", 0)
        if site.view.lazy:
            slot = self._lazy_slot(position, key, form, place)
        else:
            slot = site.slot(key, place, site.view.parameters[position].slots[key])
        if slot.form == "nest":
            return slot._replace(nested_names=self._structure.names_under(site.leaf_name(key, place)))
        return slot

    def _lazy_slot(self, position: int, key: str, form: Form, place: Place) -> Slot:
        site = self._site
        if form in ("value", "nest"):
            return Slot(key, place, form, None)
        if form == "tensor":
            stored = self._metadata.tensors.get(self._stored.stored_name(key, place) or "")
            if stored is None:
                return Slot(key, place, "value", None)  # to be reported as missing
            shape = None if stored.shape == place.shape else stored.shape
            return site.slot(key, place, site.view.new_slot(position, shape, stored.dtype))

        own_slots = site.view.parameters[position].slots
        if key in own_slots:
            reused = site.slot(key, place, own_slots[key])
            if reused.form == form:
                return reused
        return site.slot(key, place, site.view.new_slot(position, None, None))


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
