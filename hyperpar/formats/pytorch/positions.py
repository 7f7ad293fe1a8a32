"""Works out which parameter each position of a PyTorch optimizer stood for, from their shapes and their order.

A parameter group lists its parameters in the model's order, unless the program has shuffled them. It may skip any, as
it does those that are frozen or in another group. An answer is given only if there is no other.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hyperpar.layout import Shape

GroupShapes = Sequence[Sequence[Shape | None]]
"""For each group, its parameters' shapes. That of a parameter which has no slots is not known."""
MayHold = Callable[[int, str], bool]
"""Says whether the group with a number may hold the parameter with a name."""

# The Trainer's second group has these names, and the weights of every LayerNorm, whatever that is called.
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)", re.IGNORECASE)
_TRAINER_GROUP_COUNT = 2


def any_group(group: int, name: str) -> bool:
    return True


def name_positions(
    groups: GroupShapes, parameters: Mapping[str, Shape], may_hold: MayHold = any_group
) -> list[list[str]] | None:
    """Returns each group's names, or None unless exactly one naming fits.

    Args:
        groups: What the optimizer's state shows.
        parameters: The shapes of the tensors that may have been trained, in the model's order.
        may_hold: What else is known of the groups.
    """
    owners: dict[str, int] = {}
    while True:
        namings = []
        owner_count = len(owners)
        for number, shapes in enumerate(groups):
            pool = [name for name in parameters if owners.get(name, number) == number and may_hold(number, name)]
            earliest = _first_fit(shapes, pool, parameters)
            latest = _first_fit(shapes[::-1], pool[::-1], parameters)
            if earliest is None or latest is None:
                return None
            # A position that gets one name from either end can have no other, so the other groups cannot have it.
            settled = [first for first, last in zip(earliest, reversed(latest), strict=True) if first == last]
            owners |= dict.fromkeys(settled, number)
            namings.append(earliest)
        if len(owners) == sum(map(len, groups)):
            return namings
        if len(owners) == owner_count:
            return None


def has_trainer_groups(groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whether `param_groups` look as the Trainer makes them, and so are surely in the model's order."""
    return len(groups) == _TRAINER_GROUP_COUNT and groups[-1].get("weight_decay") == 0


def name_trainer_positions(groups: GroupShapes, parameters: Mapping[str, Shape]) -> list[list[str]] | None:
    """As `name_positions`. Where shapes leave a doubt, the way in which transformers' Trainer forms groups decides."""

    def may_hold(group: int, name: str) -> bool:
        is_exempt = _NOT_DECAYED.search(name) is not None
        return not is_exempt if group == 0 else is_exempt or len(parameters[name]) == 1

    naming = name_positions(groups, parameters)
    if naming is None and len(groups) == _TRAINER_GROUP_COUNT:
        return name_positions(groups, parameters, may_hold)
    return naming


def _first_fit(
    shapes: Sequence[Shape | None], pool: Sequence[str], parameters: Mapping[str, Shape]
) -> list[str] | None:
    """Gives each position the next name that has its shape."""
    names = []
    remaining = iter(pool)
    for shape in shapes:
        name = next((name for name in remaining if shape in (None, parameters[name])), None)
        if name is None:
            return None
        names.append(name)
    return names
