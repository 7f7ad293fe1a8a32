"""Names the positions of a Trainer's optimizer without the model at hand.

A safetensors file sorts its names, so the model's order is lost. `module_orders.json` has it for each family of
transformers' models: for every module with several children, their names in order. `tests/tools/module_orders.py`
writes that table. Nothing is assumed of names that it lacks.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cmp_to_key
from importlib.resources import files
from itertools import combinations

from hyperpar.formats.pytorch.positions import GroupShapes, name_positions, name_trainer_positions
from hyperpar.layout import Shape

_ORDERS_OF_ANY_MODEL = ("weight bias", "lora_A lora_B")

_Precedence = frozenset[tuple[str, str]]
"""Pairs of children, of which the first is built before the second."""


class _OrderUnknownError(Exception):
    pass


def name_by_family(groups: GroupShapes, parameters: Mapping[str, Shape], family: str | None) -> list[list[str]] | None:
    """Each group's names, or None if there is any doubt.

    Args:
        groups: The shapes at the optimizer's positions.
        parameters: The shapes of the model's tensors, in any order.
        family: The `model_type` of its config, if transformers' own code builds it.
    """
    precedence = _precedence(family)
    ordered = _in_order(parameters, precedence)
    if ordered is not None:
        return name_trainer_positions(groups, {name: parameters[name] for name in ordered})
    return _name_shape_by_shape(groups, parameters, precedence)


def _name_shape_by_shape(
    groups: GroupShapes, parameters: Mapping[str, Shape], precedence: _Precedence
) -> list[list[str]] | None:
    """Only tensors of one shape can be mistaken for each other, so it is enough to know the order among those."""
    names_by_shape = {}
    for shape in {shape for shapes in groups for shape in shapes}:
        ordered = _in_order((name for name in parameters if parameters[name] == shape), precedence)
        if shape is None or ordered is None:
            return None
        alike = [[shape] * shapes.count(shape) for shapes in groups]
        naming = name_positions(alike, dict.fromkeys(ordered, shape))
        if naming is None:
            return None
        names_by_shape[shape] = [iter(names) for names in naming]
    return [
        [next(names_by_shape[shape][number]) for shape in shapes if shape is not None]
        for number, shapes in enumerate(groups)
    ]


def _in_order(names: Iterable[str], precedence: _Precedence) -> list[str] | None:
    def compare(first: Sequence[str], second: Sequence[str]) -> int:
        own, other = next((pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]), ("", ""))
        if own.isdecimal() and other.isdecimal():
            return int(own) - int(other)
        is_before = (own, other) in precedence
        is_after = (other, own) in precedence
        if is_before == is_after:
            raise _OrderUnknownError
        return -1 if is_before else 1

    try:
        return [".".join(parts) for parts in sorted((name.split(".") for name in names), key=cmp_to_key(compare))]
    except _OrderUnknownError:
        return None


@cache
def _precedence(family: str | None) -> _Precedence:
    table = json.loads((files("hyperpar.formats.trainer") / "module_orders.json").read_bytes())
    orders = [*_ORDERS_OF_ANY_MODEL, *table.get(family, ())]
    return frozenset(pair for order in orders for pair in combinations(order.split(), 2))
