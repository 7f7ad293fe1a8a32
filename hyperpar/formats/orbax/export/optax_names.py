"""What Optax calls the things that hyperpar stores for an optimizer, and their values in a checkpoint."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import RECORD, STEP, OptimizerRecord, decode_each

OPTAX_KIND = "optax."
SUMS = "acc_grads"
SETTING_NAMES = {"learning_rate": "lr", "b1": "beta1", "b2": "beta2"}

_ADAM = {"mu": FIRST_MOMENT, "nu": SECOND_MOMENT}
_CENTERED_RMS = {"mu": "rms_mu", "nu": "rms_nu"}
_MULTI_STEPS = ("mini_step", "gradient_step", "inner_opt_state", SUMS)
_STATES: list[tuple[tuple[str, ...], dict[str, str]]] = [
    (("count", "mu", "nu"), _ADAM),
    (("count", "mu", "nu"), {"mu": "belief_mu", "nu": "belief_nu"}),
    (("count", "mu", "nu"), _CENTERED_RMS),
    (("count", "mu", "nu", "nu_max"), _ADAM | {"nu_max": "max_exp_avg_sq"}),
    (("trace",), {"trace": MOMENTUM}),
    (("count", "mu"), {"mu": "lion_mu"}),
    (("nu",), {"nu": "rms_nu"}),
    (("count", "nu"), {"nu": "rms_nu"}),
    (("mu", "nu"), _CENTERED_RMS),
    (("sum_of_squares",), {"sum_of_squares": "sum_of_squares"}),
    (("e_g", "e_x"), {"e_g": "e_g", "e_x": "e_x"}),
    (("count", "ema"), {"ema": "ema"}),
    (_MULTI_STEPS, {SUMS: SUMS}),
    ((*_MULTI_STEPS, "skip_state"), {SUMS: SUMS}),
    (("mini_step", "gradient_step", SUMS), {SUMS: SUMS}),  # `nnx.state` drops an inner state that is empty
]
FIELD_OF_SLOT = {slot: field for _, slots in _STATES for field, slot in slots.items()}


@cache
def slots_of_state(fields: frozenset[str]) -> list[dict[str, str]]:
    """For each of Optax's states that has just these fields, the slot that each field holds. Orbax keeps no classes."""
    return [slots for own_fields, slots in _STATES if fields == set(own_fields)]


def slot_keys(optimizer: SavedOptimizer) -> set[str]:
    return {key for parameter in optimizer.parameters.values() for key in parameter.entries} - {STEP, RECORD}


def steps_of(reader: Reader, optimizer: SavedOptimizer, parameters: Iterable[str]) -> set[int]:
    """The numbers of updates that these parameters have had."""
    names = (optimizer.parameters[name].entries.get(STEP) for name in parameters)
    numbers = (whole_number(reader, name) for name in names if name is not None)
    return {number for number in numbers if number is not None}


def whole_number(reader: Reader, name: str) -> int | None:
    """A count, which may be stored as a plain value or as a tensor. None if the name is that of something else."""
    tensor = reader.metadata.tensors.get(name)
    is_one_element = tensor is not None and set(tensor.shape) <= {1}
    value = read_tensor(reader, name).item() if is_one_element else reader.metadata.values.get(name)
    try:
        return int(value) if value is not None and int(value) == value and 0 <= value < 2**31 else None
    except (TypeError, ValueError, OverflowError):
        return None


def first_record(optimizer: SavedOptimizer, parameters: Iterable[str]) -> OptimizerRecord:
    """The first that these parameters have, or else a blank one."""
    records = (optimizer.parameters[name].record for name in parameters)
    return next((record for record in records if record is not None), OptimizerRecord(""))


def counters_of(optimizer: SavedOptimizer) -> dict[str, Any]:
    """The counters of an Optax state, as `<state>.<field>`, in the order of its chain."""
    record = first_record(optimizer, optimizer.parameters)
    if not record.optimizer.startswith(OPTAX_KIND):
        return {}
    counters = decode_each(record.counters)
    states = record.optimizer.removeprefix(OPTAX_KIND).split("+")
    return {name: value for state in states for name, value in counters.items() if name.startswith(f"{state}.")}
