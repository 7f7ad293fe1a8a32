"""The entries of another framework's optimizer, for the class of MindSpore's that is most like it."""

from collections.abc import Iterator

from hyperpar.formats.mindspore.slots import GLOBAL_STEP, MAXIMUM, NOT_STARTED, POWERS, SETTINGS, USUAL_BETAS
from hyperpar.formats.mindspore_export import classes
from hyperpar.formats.mindspore_export.entries import Entry, Role, filled
from hyperpar.formats.mindspore_export.optimizers import LIKE_REMEDY, OptimizerEntries, beside, number, run_step
from hyperpar.metadata import StoredTensor
from hyperpar.platform.beta_powers import STEP_IS_LOWER_BOUND
from hyperpar.platform.optimizers import MOMENTUM, SECOND_MOMENT
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.record import MASTER_COPY


class ForeignEntries(OptimizerEntries):
    """Its counters are worked out from the step."""

    def _entries(self) -> Iterator[Entry]:
        kind = self._record.optimizer or "an unknown optimizer"
        keys = {key for name in self._parameters for key in self._slots(name, None)} - {MASTER_COPY}
        usual = classes.usual_optimizer(kind, keys, next(iter(self._settings.values()), {}))
        if usual is None:
            self._note(f"MindSpore has no match for {kind}, so its slots keep hyperpar's names, and will not be loaded")
            for name in self._parameters:
                yield from self._slots(name, None).values()
            return

        self._note(
            f"the state of {kind} is written for {classes.public_name(usual.kind)}{usual.caveat}. Build that with the "
            f"same settings; for another class, {LIKE_REMEDY}"
        )
        yield from self._numbers(usual)
        blank = []
        for name in self._parameters:
            slots = self._slots(name, usual.kind)
            weights = self._metadata.tensors.get(name)
            is_blank = not slots.keys() & usual.slots
            if is_blank and weights is not None:
                blank.append(name)
                slots |= {key: self._zero_slot(usual.kind, key, name, weights) for key in usual.slots}
            yield from slots.values()
            if usual.kind == classes.SGD and MOMENTUM in slots:
                yield from beside(slots[MOMENTUM], "accum.", NOT_STARTED, is_blank)
            if classes.STATE_STEP in usual.counters and SECOND_MOMENT in slots and MAXIMUM not in slots:
                yield from beside(slots[SECOND_MOMENT], "exp_avg_sq.", MAXIMUM, 0)
        if blank:
            self._note(f"no state is stored for {some_names(blank)}, so their slots are zero")

    def _zero_slot(self, kind: str, key: str, parameter: str, weights: StoredTensor) -> Entry:
        name = classes.slot_prefix(kind, key) + self._weight_name(parameter)
        return Entry(name, *filled(*weights, 0), Role.SLOT, key=key, parameters=(parameter,))

    def _numbers(self, usual: classes.UsualOptimizer) -> Iterator[Entry]:
        step = run_step(self._reader) if self._facts.step is None else self._facts.step
        if step is None:
            self._note("the checkpoint has no count of steps, so MindSpore's starts at 0")
        if STEP_IS_LOWER_BOUND in self._record.details:
            self._note(f"it had taken at least {step} steps, and perhaps more")
        for name in usual.counters:
            shape = classes.counter_shape(usual.kind, name, "int32")
            if name in POWERS:
                yield number(name, name, shape, "float32", classes.beta_power(self._beta(name), step or 0))
            else:
                yield number(name, name, shape, "int32", min(step or 0, classes.MAX_STEP))
        for name, key in SETTINGS.items() if GLOBAL_STEP in usual.counters else ():
            value = self._facts.setting(key)
            if key == "momentum" and MOMENTUM not in usual.slots:
                continue
            if value is None:
                self._note(f"the checkpoint has no single {name}, so it will not be loaded, and the program's stays")
            else:
                yield number(name, key, (), "float32", value)

    def _beta(self, power: str) -> float:
        key = power.removesuffix("_power")
        beta = self._facts.setting(key)
        if beta is None:
            self._note(f"the checkpoint has no single {key}, so {power} is a GUESS, from {key}={USUAL_BETAS[key]}")
        return USUAL_BETAS[key] if beta is None else beta
