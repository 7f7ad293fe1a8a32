"""Fills the names of a checkpoint that the MindSpore program wrote with the source's data."""

from collections.abc import Iterator
from dataclasses import replace

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats import run_names
from hyperpar.formats.mindspore.slots import MAXIMUM, NOT_STARTED, UNNAMED_KIND
from hyperpar.formats.mindspore_export import classes
from hyperpar.formats.mindspore_export.clashes import without_clashes
from hyperpar.formats.mindspore_export.contents import contents_of
from hyperpar.formats.mindspore_export.counters import counter_after
from hyperpar.formats.mindspore_export.entries import Contents, Entry, OptimizerFacts, Role, as_number, filled
from hyperpar.formats.mindspore_export.optimizers import run_step
from hyperpar.formats.mindspore_export.pairing import pair_weights
from hyperpar.formats.mindspore_export.roles import with_roles_from_names
from hyperpar.formats.mindspore_runs.exported import ExportedView
from hyperpar.formats.reader import Reader
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.comparing import differences
from hyperpar.state.optimizers.record import MASTER_COPY

_START_AT_ZERO = (FIRST_MOMENT, SECOND_MOMENT, MAXIMUM, MOMENTUM)
_STEP_NAMES = ("step_num", "step", "global_step")
_EPOCH_NAMES = ("epoch_num", "epoch", run_names.EPOCH)
_SUMMED_GRADIENTS = "accu_grads."


def contents_like(reader: Reader, like: Reader) -> Contents:
    """The contents of an export of `reader`, under the names of `like`.

    Raises:
        MismatchError: If the source lacks a weight or a slot, or has it in another shape.
    """
    if isinstance(like, ExportedView):
        like = like.other_views()[0]
    return _Filler(reader, like).fill()


class _Filler:
    def __init__(self, reader: Reader, like: Reader) -> None:
        self._reader = reader
        self._ties = reader.metadata.ties
        self._source = with_roles_from_names(contents_of(reader), reader.metadata.step)
        self._like = without_clashes(with_roles_from_names(contents_of(like), like.metadata.step))
        self._notes: list[str] = []
        self._from_like: list[str] = []
        self._blank: dict[str, None] = {}
        self._problems: list[str] = []

        self._weights = pair_weights(self._source, reader.metadata, self._like, like.metadata, self._notes)
        self._by_source = {name: entry for entry in self._source.entries for name in entry.sources}
        self._parameters = {
            name: self._weights[entry.name]
            for entry in self._like.entries
            if entry.role is Role.WEIGHT
            for name in entry.sources
        }
        """The source's name for each weight, by the like's."""
        self._slots = {
            (entry.owner, self._holder(entry.parameters[0]), entry.key): entry
            for entry in self._source.entries
            if entry.role is Role.SLOT and entry.sources
        }
        self._with_state = {(owner, parameter) for owner, parameter, key in self._slots if key != MASTER_COPY}
        self._partners = {owner: self._partner(owner) for owner in self._like.optimizers}
        """The source's optimizer for each of the like's."""

    def fill(self) -> Contents:
        entries = [own for entry in self._like.entries for own in self._filled(entry)]
        if self._problems:
            raise MismatchError(
                "the source's optimizer does not fit that of --like; use a checkpoint of the same kind of optimizer, "
                f"or leave the source's out with --ignore:{bullet_list(self._problems)}"
            )
        entries = self._with_aliases(entries)
        used = {name for entry in entries for name in entry.sources}
        values = self._reader.metadata.values
        loose = [own for own in self._source.entries if own.sources and own.sources[0] in values]
        # A value that the program does not ask for does no harm, unless it has a name that the program does ask for.
        names = {entry.name for entry in entries}
        entries += [own for own in loose if used.isdisjoint(own.sources) and own.name not in names]
        owners = {"", *self._partners.values()}
        implied = {name: owner for name, owner in self._source.implied.items() if owner in owners}
        return Contents(entries, {}, implied, [*self._notes, *self._last_notes(entries)])

    def _with_aliases(self, entries: list[Entry]) -> list[Entry]:
        """A tied tensor is carried under all of its names, although MindSpore has only one for it."""
        used = {name for entry in entries for name in entry.sources}
        unused: dict[str, list[str]] = {}
        for name in dict.fromkeys([*self._ties, *self._ties.values()]):
            if name not in used:
                unused.setdefault(self._holder(name), []).append(name)
        return [
            replace(entry, sources=(*entry.sources, *unused.pop(self._holder(entry.sources[0]), ())))
            if entry.sources
            else entry
            for entry in entries
        ]

    def _holder(self, name: str) -> str:
        return self._ties.get(name, name)

    def _partner(self, owner: str) -> str | None:
        best = self._best_fitting(owner)
        shown = owner or "the optimizer"
        if not best:
            self._notes.append(f"the source has no state for {shown}, so the export lacks it, and it will start afresh")
            return None
        if len(best) > 1 and owner not in best:
            raise MismatchError(f"{' and '.join(best)} both fit {shown} of --like; leave one out with --ignore")
        partner = owner if owner in best else best[0]
        self._compare(self._source.optimizers[partner], self._like.optimizers[owner], shown)
        return partner

    def _best_fitting(self, owner: str) -> list[str]:
        """The source's optimizers that train most of the parameters of one of the like's."""
        slots = [entry for entry in self._like.entries if entry.role is Role.SLOT and entry.owner == owner]
        trained = [entry.parameters[0] for entry in slots] or self._like.optimizers[owner].settings
        wanted = {self._holder(self._parameters.get(name, "")) for name in trained}
        fits = {}
        for name, facts in self._source.optimizers.items():
            with_state = {parameter for own, parameter in self._with_state if own == name}
            shared = wanted & (with_state | set(map(self._holder, facts.settings)))
            if shared:
                # LARS has the same parameters as the optimizer within it, but no slots.
                fits[name] = (len(shared), bool(with_state) == bool(slots))
        return [name for name, fit in fits.items() if fit == max(fits.values())]

    def _compare(self, source: OptimizerFacts, like: OptimizerFacts, shown: str) -> None:
        if source.kind != like.kind or like.kind == UNNAMED_KIND:
            self._notes.append(
                f"the state of {source.kind or 'an unknown optimizer'} goes into the optimizer of --like, which "
                "keeps its own update rule and the settings that are built into it"
            )
        differing: dict[str, str] = {}
        for name, settings in like.settings.items():
            differing |= differences(source.settings.get(self._parameters.get(name, ""), {}), settings)
        self._notes += [f"{shown}: {text.replace(' here ', ' in --like ')}" for text in differing.values()]

    def _filled(self, entry: Entry) -> Iterator[Entry]:
        if entry.role is Role.WEIGHT:
            yield self._taken(entry, self._by_source[self._weights[entry.name]])
        elif entry.role is Role.OTHER:
            yield self._other(entry)
        elif (partner := self._partners[entry.owner]) is None:
            return
        elif entry.role is Role.SLOT:
            yield from self._slot(entry, partner)
        else:
            yield self._number(entry, partner)

    def _taken(self, entry: Entry, own: Entry) -> Entry:
        return replace(entry, tensor=own.tensor, data=own.data, sources=own.sources)

    def _set(self, entry: Entry, value: float) -> Entry:
        tensor, data = filled(*entry.tensor, value)
        return replace(entry, tensor=tensor, data=data, sources=())

    def _kept(self, entry: Entry) -> Entry:
        self._from_like.append(entry.name)
        return replace(entry, sources=())

    def _slot(self, entry: Entry, partner: str) -> Iterator[Entry]:
        parameter = self._parameters.get(entry.parameters[0])
        if parameter is None:
            self._problems.append(f"{entry.name}: --like lacks its parameter; save the net there too")
            return
        holder = self._holder(parameter)
        own = self._slots.get((partner, holder, entry.key))
        has_state = (partner, holder) in self._with_state
        if own is not None and own.tensor.shape == entry.tensor.shape:
            yield self._taken(entry, own)
        elif own is not None:
            shapes = f"{list(entry.tensor.shape)}, but {own.sources[0]} has {list(own.tensor.shape)}"
            self._problems.append(f"{entry.name}: expected the shape {shapes}")
        elif entry.key == NOT_STARTED:
            yield self._set(entry, not has_state or self._source.optimizers[partner].step == 0)
        elif entry.key == MASTER_COPY:
            yield replace(self._taken(entry, self._by_source[parameter]), sources=())
        elif entry.key == MAXIMUM and self._is_idle(entry):
            yield self._set(entry, 0)
        elif not has_state and entry.key in _START_AT_ZERO:
            self._blank[parameter] = None
            yield self._set(entry, 0)
        else:
            self._problems.append(f"{entry.name}: the source has no {entry.key} for {parameter}")

    def _is_idle(self, entry: Entry) -> bool:
        """A file does not say whether AMSGrad is on, and some classes store its slot either way."""
        is_from_file = self._like.optimizers[entry.owner].kind == UNNAMED_KIND
        return entry.name.startswith(f"{MAXIMUM}.") if is_from_file else not entry.sources

    def _number(self, entry: Entry, partner: str) -> Entry:
        facts = self._source.optimizers[partner]
        numbers = [own for own in self._source.entries if own.role is Role.NUMBER and own.owner == partner]
        own = next((own for own in numbers if own.name == entry.name), None)
        # The classes that have a `state_step` start it at different numbers.
        if own is not None and classes.is_mindspores(facts.kind) and entry.key != classes.STATE_STEP:
            if own.tensor == entry.tensor:
                return self._taken(entry, own)
            if own.array().size == 1 and entry.tensor.shape in ((), (1,)):
                return self._set(entry, own.array().item())

        step = run_step(self._reader) if facts.step is None else facts.step
        value = counter_after(step, entry, facts, self._like.optimizers[entry.owner], self._notes)
        if value is None:
            parameters = [self._parameters[name] for name in entry.parameters if name in self._parameters]
            value = facts.setting(entry.key, parameters)
        if value is None:
            return self._kept(entry)
        is_as_stored = own is not None and own.tensor == entry.tensor and as_number(own.array()) == value
        return self._taken(entry, own) if own is not None and is_as_stored else self._set(entry, value)

    def _other(self, entry: Entry) -> Entry:
        loose = [own for own in self._source.entries if own.role in (Role.OTHER, Role.WEIGHT)]
        for own in loose:
            is_same = own.name == entry.name or not set(own.sources).isdisjoint(entry.sources)
            if is_same and own.tensor.shape == entry.tensor.shape:
                return self._taken(entry, own)
        if entry.name.startswith(_SUMMED_GRADIENTS):
            return self._set(entry, 0)
        count = self._count(entry.name) if entry.tensor.shape in ((), (1,)) else None
        return self._kept(entry) if count is None else self._set(entry, count)

    def _count(self, name: str) -> float | None:
        """The source's step or epoch, for a name that stands for either."""
        if name in _EPOCH_NAMES:
            epochs = (as_number(self._reader.metadata.values.get(own)) for own in _EPOCH_NAMES)
            return next((epoch for epoch in epochs if epoch is not None), None)
        if name not in _STEP_NAMES:
            return None
        steps = (run_step(self._reader), *(facts.step for facts in self._source.optimizers.values()))
        return next((step for step in steps if step is not None), None)

    def _last_notes(self, entries: list[Entry]) -> Iterator[str]:
        if self._from_like:
            yield f"the source lacks these, so they have the values of --like: {some_names(self._from_like, 20)}"
        if self._blank:
            yield f"no optimizer state is stored for {some_names(list(self._blank))}, so their slots are zero"
        dtypes = {entry.name: entry.tensor.dtype for entry in self._like.entries if entry.role is not Role.OTHER}
        others = [entry.name for entry in entries if dtypes.get(entry.name, entry.tensor.dtype) != entry.tensor.dtype]
        if others:
            yield f"these keep the source's dtype, which load_param_into_net converts: {some_names(others)}"
