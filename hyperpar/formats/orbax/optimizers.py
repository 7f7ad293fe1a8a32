"""How Optax names an optimizer's entries: `<state>.<slot>.<parameter>`, beside that state's `count`.

This serves loads into another optimizer. One with the same structure is loaded as the pytree that it is.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from hyperpar.formats.optimizers import ForeignOptimizer, OptimizerQuery
from hyperpar.formats.reader import read_tensor
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import STEP

_SLOT_KEYS = {"mu": FIRST_MOMENT, "nu": SECOND_MOMENT, "nu_max": "max_exp_avg_sq", "trace": MOMENTUM}
_SUMS = "acc_grads"
_VARIABLE_SUFFIX = ".value"  # Orbax stores the array of an NNX variable under this
_SLOT = re.compile(r"(?P<state>(?:.*?\.)??)(?P<slot>mu|nu|nu_max|trace|acc_grads)\.(?P<parameter>.+?)(?:\.value)?")
_COUNT = re.compile(r"(.*\.)?(count|step|gradient_step)")
# The other numbers that `inject_hyperparams`, `MultiSteps` and `apply_if_finite` keep.
_WRAPPERS_NUMBER = re.compile(r"(.*\.)?(hyperparams\.\w+|mini_step|notfinite_count|last_finite|total_notfinite)")


def find_optax_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    found = {name: _SLOT.fullmatch(name.removeprefix(query.prefix)) for name in query.names}
    matches = {name: match for name, match in found.items() if match is not None and match["slot"] in _SLOT_KEYS}
    if not matches:
        return None
    others = {name.removesuffix(_VARIABLE_SUFFIX): name for name, match in found.items() if match is None}
    numbers = {bare: _read_number(query, name) for bare, name in others.items() if _is_kept_number(query, bare, name)}
    counts = {name: int(number) for name, number in numbers.items() if _COUNT.fullmatch(name)}

    slots = {}
    steps = {}
    for name, match in matches.items():
        slots[query.stored_name(_SLOT_KEYS[match["slot"]], match["parameter"])] = name
        # Momentum has no count of its own, but a schedule beside it may.
        step = counts.get(f"{query.prefix}{match['state']}count", next(iter(counts.values()), None))
        if step is not None:
            steps[query.stored_name(STEP, match["parameter"])] = step

    consumed = [others[name] for name in numbers]
    sums = {name: match for name, match in found.items() if match is not None and name not in matches}
    # Between two updates, the sums of `MultiSteps` are zero. At any other time they must be left out on purpose.
    if not any(numbers.get(f"{query.prefix}{match['state']}mini_step", 1) for match in sums.values()):
        consumed += sums
        if any(_SUMS in state.slots for state in query.site.view.parameters):
            slots |= {query.stored_name(_SUMS, match["parameter"]): name for name, match in sums.items()}
    return ForeignOptimizer(slots, steps, consumed, _notes(numbers, counts, set(steps.values())))


def _is_kept_number(query: OptimizerQuery, bare_name: str, name: str) -> bool:
    if _COUNT.fullmatch(bare_name):
        return True
    tensor = query.reader.metadata.tensors.get(name)
    return _WRAPPERS_NUMBER.fullmatch(bare_name) is not None and (tensor is None or not tensor.shape)


def _read_number(query: OptimizerQuery, name: str) -> Any:
    values = query.reader.metadata.values
    return values[name] if name in values else read_tensor(query.reader, name).max()


def _notes(numbers: Mapping[str, Any], counts: Collection[str], steps: set[int]) -> list[str]:
    notes = []
    for name, number in numbers.items():
        lost = f"{name} is {number!s} in the checkpoint, and is not carried over: this optimizer has another structure"
        if name not in counts:
            notes.append(lost)
        elif number not in steps:
            notes.append(f"{lost}, so it takes only the moments' count of {max(steps)}")
    return notes
