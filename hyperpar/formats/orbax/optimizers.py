"""How Optax names an optimizer's entries: `<state>.<slot>.<parameter>`, beside that state's `count`.

This serves loads into another optimizer. One with the same structure is loaded as the pytree that it is.
"""

import re
from collections.abc import Mapping

from hyperpar.formats.optimizers import ForeignOptimizer, OptimizerQuery
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import STEP

_SLOT_KEYS = {"mu": FIRST_MOMENT, "nu": SECOND_MOMENT, "trace": MOMENTUM}
_VARIABLE_SUFFIX = ".value"  # Orbax stores the array of an NNX variable under this
_SLOT = re.compile(r"(?P<state>(?:.*?\.)??)(?P<slot>mu|nu|trace)\.(?P<parameter>.+?)(?:\.value)?")


def find_optax_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    matches = {}
    count_names = {}
    for name in query.names:
        match = _SLOT.fullmatch(name.removeprefix(query.prefix))
        bare_name = name.removesuffix(_VARIABLE_SUFFIX)
        if match is not None:
            matches[name] = match
        elif bare_name.endswith((".count", ".step")):
            count_names[bare_name] = name
    if not matches:
        return None

    counts = {bare_name: query.read_count(name) for bare_name, name in count_names.items()}
    first_count = next(iter(counts.values()), None)
    slots = {}
    steps = {}
    for name, match in matches.items():
        slots[query.stored_name(_SLOT_KEYS[match["slot"]], match["parameter"])] = name
        # Momentum has no count of its own, but a schedule beside it may.
        step = counts.get(f"{query.prefix}{match['state']}count", first_count)
        if step is not None:
            steps[query.stored_name(STEP, match["parameter"])] = step
    return ForeignOptimizer(slots, steps, list(count_names.values()), _notes(counts, set(steps.values())))


def _notes(counts: Mapping[str, int], steps: set[int]) -> list[str]:
    return [
        f"{name} is {count} in the checkpoint, and is not carried over: this optimizer has another structure, so it "
        f"takes only the moments' count of {max(steps)}"
        for name, count in counts.items()
        if count not in steps
    ]
