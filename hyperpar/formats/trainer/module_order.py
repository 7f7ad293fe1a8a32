"""Names the positions of a Trainer's optimizer without the model at hand.

A safetensors file sorts its names, so the model's order is lost. `module_orders.json` has it for each family of
transformers' models: for every module with several children, their names in order. `earlier_orders.json` has the
orders that some releases of transformers 4 had instead. `tests/tools/module_orders.py` writes both tables. Nothing is
assumed of names that they lack.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cmp_to_key
from importlib.resources import files
from itertools import combinations
from typing import Any, NamedTuple

from hyperpar.formats.pytorch.positions import GroupShapes, name_positions, name_trainer_positions
from hyperpar.layout import Shape

_ORDERS_OF_ANY_MODEL = ("weight bias", "lora_A lora_B")
_EARLIER_MAJOR = "4."

_Precedence = frozenset[tuple[str, str]]
"""Pairs of children, of which the first is built before the second."""


class _OrderUnknownError(Exception):
    pass


class Family(NamedTuple):
    name: str | None = None
    """The config's `model_type`, if transformers' own code builds the model."""
    release: str = ""
    """The version of transformers that saved it, such as `4.46`."""


def name_by_family(groups: GroupShapes, parameters: Mapping[str, Shape], family: Family) -> list[list[str]] | None:
    """Each group's names, or None if there is any doubt.

    Args:
        groups: The shapes at the optimizer's positions.
        parameters: The shapes of the model's tensors, in any order.
        family: What the config says of the model.
    """
    first, *others = (_name(groups, parameters, precedence) for precedence in _possible_precedences(family))
    return first if all(other == first for other in others) else None


def may_have_had_other_order(family: Family) -> bool:
    """Whether the release that saved the model may have built it otherwise than transformers 5 does."""
    return any(_earlier_orders(family))


def _name(groups: GroupShapes, parameters: Mapping[str, Shape], precedence: _Precedence) -> list[list[str]] | None:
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


def _possible_precedences(family: Family) -> Iterator[_Precedence]:
    current = _pairs([*_ORDERS_OF_ANY_MODEL, *_table("module_orders.json").get(family.name, ())])
    for orders in _earlier_orders(family):
        earlier = _pairs(orders)
        yield frozenset(pair for pair in current if pair[::-1] not in earlier) | earlier


def _earlier_orders(family: Family) -> list[Sequence[str]]:
    """The differences of each release that may be like the family's. One that is not listed may be like any that is."""
    if not family.release.startswith(_EARLIER_MAJOR):
        return [()]
    table = _table("earlier_orders.json")
    releases = [family.release] if family.release in table else list(table)
    return [table[release].get(family.name, ()) for release in releases]


def _pairs(orders: Iterable[str]) -> _Precedence:
    return frozenset(pair for order in orders for pair in combinations(order.split(), 2))


@cache
def _table(name: str) -> Any:
    return json.loads((files("hyperpar.formats.trainer") / name).read_bytes())
