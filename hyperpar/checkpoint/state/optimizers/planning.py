"""Decides which leaves an optimizer takes from a checkpoint. It changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyperpar.checkpoint.state.optimizers.comparing import differences, remarks
from hyperpar.checkpoint.state.optimizers.leaves import Leaf, Site
from hyperpar.checkpoint.state.optimizers.naming import Place
from hyperpar.checkpoint.state.optimizers.record import RECORD, STEP, Form, Record, decode_each
from hyperpar.checkpoint.state.optimizers.stored import StoredOptimizer
from hyperpar.errors import MismatchError

_SHOWN_NAMES = 3


@dataclass
class Wanted:
    """One parameter's part in a load."""

    place: Place
    record: Record | None
    leaves: list[Leaf] = field(default_factory=list)
    is_blank: bool = False
    """Whether the checkpoint says that it has no state."""


class Plan:
    def __init__(self, site: Site, stored: StoredOptimizer, ignore: Callable[[str], bool]) -> None:
        self.site, self._stored, self._ignore = site, stored, ignore
        self.wanted = [Wanted(*stored.find(places)) for places in site.places]
        self._kinds = {wanted.record.optimizer for wanted in self.wanted if wanted.record}
        self.is_same_kind = self._kinds == {site.view.kind}
        for position, wanted in enumerate(self.wanted):
            self._choose_leaves(position, wanted)
        if self.is_same_kind:
            self._check_groups()

    def _choose_leaves(self, position: int, wanted: Wanted) -> None:
        place, record = wanted.place, wanted.record
        if not self.site.view.parameters[position].elsewhere:
            wanted.is_blank = record is not None and not record.slots
            forms = {} if wanted.is_blank else self._forms(position, wanted)
            wanted.leaves = [self._leaf(position, slot, form, place) for slot, form in forms.items()]
        # Another tool's checkpoint has slots and no record. With neither, the record is what gets reported missing.
        if record is not None or not any(self._stored.name_of(leaf.slot, place) for leaf in wanted.leaves):
            wanted.leaves.append(Leaf(RECORD, place, "value", ""))

    def _forms(self, position: int, wanted: Wanted) -> Mapping[str, Form]:
        view, record = self.site.view, wanted.record
        if view.lazy and (self.is_same_kind or not (self._kinds or self._has_bare_slots(wanted.place))):
            return record.slots if record else {}
        forms: dict[str, Form] = dict.fromkeys(view.needed_slots(position), "like_parameter")
        # Adam's moments mean nothing without their step count.
        if self._stored.name_of(STEP, wanted.place) or ("exp_avg" in forms and not self.is_same_kind):
            forms[STEP] = "value"
        return forms

    def _has_bare_slots(self, place: Place) -> bool:
        return any(self._stored.name_of(slot, place) for slot in ("exp_avg", "momentum"))

    def _leaf(self, position: int, slot: str, form: Form, place: Place) -> Leaf:
        site, own = self.site, self.site.view.parameters[position].slots
        if slot == STEP:
            return Leaf(slot, place, "value", 0)
        if not site.view.lazy:
            return site.leaf(slot, place, own[slot])
        if form in ("value", "nest"):
            return Leaf(slot, place, form, None)
        shape, dtype = None, None
        if form == "tensor":
            tensor = self._stored.source.tensors.get(self._stored.name_of(slot, place) or "")
            if tensor is None:
                return Leaf(slot, place, "value", None)  # to be reported as missing
            shape, dtype = None if tensor.shape == place.shape else tensor.shape, tensor.dtype
        elif slot in own and (reused := site.leaf(slot, place, own[slot])).form == form:
            return reused
        return site.leaf(slot, place, site.view.new_slot(position, shape, dtype))

    def _described(self) -> Iterator[tuple[int, Place, Record]]:
        """(group, place, record) wherever the record is to be loaded."""
        for state, wanted in zip(self.site.view.parameters, self.wanted, strict=True):
            if wanted.record is not None and not self._ignore(self.site.prefix(RECORD) + wanted.place.name):
                yield state.group, wanted.place, wanted.record

    def _check_groups(self) -> None:
        view, remedy = self.site.view, f"keep this optimizer's with ignore={self.site.prefix(RECORD)[:-1]!r}"
        firsts: dict[int, tuple[Place, Record]] = {}
        for group, place, record in self._described():
            first_place, first = firsts.setdefault(group, (place, record))
            ours, theirs = first.hyperparameters | first.counters, record.hyperparameters | record.counters
            if ours != theirs:
                keys = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
                raise MismatchError(
                    f"{first_place.name} and {place.name} are in one parameter group, but were saved with different "
                    f"{', '.join(keys)}; put them in separate groups, or {remedy}"
                )
        for group, (_, record) in firsts.items() if view.fixed else ():
            found = differences(decode_each(record.hyperparameters), view.hyperparameters(group))
            if refused := [text for key, text in found.items() if key in view.fixed]:
                raise MismatchError(
                    f"{'; '.join(refused)}, and {view.kind} cannot change that once it is built. Build it with the "
                    f"stored value, or {remedy}"
                )

    def notes(self) -> list[str]:
        view = self.site.view
        has_slots = any(self._stored.name_of(leaf.slot, leaf.place) for one in self.wanted for leaf in one.leaves)
        if self.is_same_kind or not has_slots:
            return self._notes_on_order()
        origin = ", ".join(sorted(self._kinds)) or "an unknown optimizer"
        notes = [f"the state of {origin} goes into {view.kind}, which keeps its own update rule and hyperparameters"]
        pairs = {(group, id(record)): record for group, _, record in self._described()}
        for (group, _), record in pairs.items():
            notes += remarks(decode_each(record.hyperparameters), view.hyperparameters(group))
        if not view.lazy:
            notes += self._notes_on_progress()
        return [f"{self.site.name or 'the optimizer'}: {note}" for note in dict.fromkeys(notes)]

    def _notes_on_order(self) -> list[str]:
        return [
            f"{self.site.name or 'the optimizer'}: {place.name} was in parameter group {record.group}, and is now in "
            f"{group}; a scheduler keeps its rates by position, so it would give them to the wrong groups"
            for group, place, record in self._described()
            if record.group not in (None, group)
        ][:1]

    def _notes_on_progress(self) -> Iterator[str]:
        if blank := [wanted.place.name for wanted in self.wanted if wanted.is_blank]:
            more = f" and {len(blank) - _SHOWN_NAMES} more" if len(blank) > _SHOWN_NAMES else ""
            yield f"no state is stored for {', '.join(blank[:_SHOWN_NAMES])}{more}, so their slots are zero"
        names = [self._stored.name_of(STEP, wanted.place) for wanted in self.wanted]
        steps = {self._step(name) for name in names if name is not None}
        if len(steps) > 1:
            yield f"the parameters' steps range from {min(steps)} to {max(steps)}; the one count here is the greatest"
        if not steps and len(blank) < len(self.wanted):
            yield "the checkpoint has no step count, so a schedule inside this optimizer stays where it is"

    def _step(self, name: str) -> Any:
        source = self._stored.source
        return source.values[name] if name in source.values else source.read_tensor(name).max().item()
