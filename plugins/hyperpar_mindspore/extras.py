"""What an optimizer holds beside its slots and its registered Parameters, all of which MindSpore would not save."""

import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import mindspore as ms
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from hyperpar_mindspore import cells, internals

_DEEPEST_LIST = 4
_UPDATING_METHODS = ("construct", "step")
_CONTAINERS = (list, tuple, dict)
_RUNNING_TYPES = (type(None), int, float, ms.Tensor, *_CONTAINERS)


class InnerOptimizer:
    """An optimizer that another one holds.

    Args:
        optimizer: The inner one.
        originals: The outer one's weights, by the ids of its slots. The inner one may train such master copies.
    """

    def __init__(self, optimizer: Any, originals: Mapping[int, Any]) -> None:
        self.optimizer = optimizer
        self.originals = originals


class Extras(NamedTuple):
    in_place: dict[str, Any]
    """Tensors and inner optimizers by path, which a load changes where they are."""
    assigned: dict[str, Any]
    """The attributes that an update assigns, and that a load must assign too."""


def find_extras(optimizer: Any, known_ids: set[int], originals: Mapping[int, Any]) -> Extras:
    """Looks through an optimizer's attributes.

    Args:
        optimizer: The optimizer.
        known_ids: The ids of the tensors that are accounted for.
        originals: Its weights, by the ids of their slots.
    """
    assigned = {}
    optimizer_type: type = type(optimizer)
    for name in _uses_by_updates(optimizer_type).assigned:
        value = getattr(optimizer, name, None)
        if isinstance(value, _RUNNING_TYPES) and not isinstance(value, ms.Parameter | ms.ParameterTuple):
            assigned[name] = value

    in_place: dict[str, Any] = {
        name: InnerOptimizer(inner, originals) for name, inner in cells.held_optimizers(optimizer).items()
    }
    seen_ids = set(known_ids)
    for path, tensor in _held_tensors(optimizer, known_ids):
        if id(tensor) not in seen_ids and path.partition(".")[0] not in assigned:
            seen_ids.add(id(tensor))
            in_place[path] = tensor
    return Extras(in_place, assigned)


def schedule_parameters(optimizer: Any) -> Iterator[Any]:
    """The Parameters within its schedules: tables of rates, and the single rates of the groups beside those."""
    for child in filter(_is_schedule, internals.own_cells(optimizer).values()):
        yield from (parameter for _, parameter in cells.named_parameters(child))


def _held_tensors(optimizer: Any, known_ids: set[int]) -> Iterator[tuple[str, Any]]:
    yield from internals.own_persistent_buffers(optimizer).items()

    # A plain tensor is a constant to MindSpore's own optimizers.
    optimizer_type: type = type(optimizer)
    is_custom = not _is_from_mindspore(optimizer_type)
    uses = _uses_by_updates(optimizer_type)
    for name, value in vars(optimizer).items():
        is_accounted_for = isinstance(value, ms.ParameterTuple) and known_ids.issuperset(map(id, value))
        if is_accounted_for or name in internals.cell_attributes():
            continue
        # A single number is a setting, unless an update changes it, or goes through a list of them.
        may_change = name in uses.changed_in_place or (isinstance(value, list | dict) and name in uses.named)
        for path, tensor in _tensors_under(name, value, _DEEPEST_LIST):
            if isinstance(tensor, ms.Parameter) or (is_custom and (tensor.size > 1 or may_change)):
                yield path, tensor

    weight_ids = set(map(id, optimizer.parameters))
    for name, child in internals.own_cells(optimizer).items():
        tensors = {} if cells.is_optimizer(child) or _is_schedule(child) else cells.tensors_of(child)
        is_the_model = not weight_ids.isdisjoint(map(id, tensors.values()))
        if not is_the_model:
            yield from ((f"{name}.{path}", tensor) for path, tensor in tensors.items())


def _tensors_under(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, ms.Tensor):
        yield path, value
    elif depth and isinstance(value, _CONTAINERS):
        for position, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) in (bool, int, float, str):  # there are long tuples of such settings
                continue
            # Another key, such as a Parameter or its id, would not be the same in the next run.
            name = key if isinstance(key, str) else position
            yield from _tensors_under(f"{path}.{name}", item, depth - 1)


def _is_schedule(cell: Any) -> bool:
    """A schedule is part of the program, even if it keeps a table of rates in a Parameter."""
    children = internals.own_cells(cell).values()
    is_list_of_schedules = bool(children) and all(map(_is_schedule, children)) and not cells.is_optimizer(cell)
    return isinstance(cell, LearningRateSchedule) or is_list_of_schedules


class _Uses(NamedTuple):
    """What an update does with attributes, in a program's own class. Nothing else tells a count from a setting."""

    named: set[str]
    assigned: list[str]
    changed_in_place: set[str]


@lru_cache(maxsize=256)
def _uses_by_updates(optimizer_type: type) -> _Uses:
    own_classes = [base for base in optimizer_type.__mro__ if not _is_from_mindspore(base)]
    waiting = list(_UPDATING_METHODS)
    named = set(waiting)
    assigned: set[str] = set()
    changed_in_place: set[str] = set()
    while waiting:
        name = waiting.pop()
        methods = [inspect.unwrap(vars(base)[name]) for base in own_classes if name in vars(base)]
        for method in filter(inspect.isfunction, methods):
            steps = list(dis.get_instructions(method))
            assigned.update(step.argval for step in steps if step.opname == "STORE_ATTR")
            changed_in_place.update(_changed_in_place(steps))
            waiting += set(method.__code__.co_names) - named
            named.update(method.__code__.co_names)
    return _Uses(named, sorted(assigned), changed_in_place)


def _changed_in_place(steps: Sequence[dis.Instruction]) -> Iterator[str]:
    """Finds `x` in `self.x.add_(...)`, in `ops.assign_add(self.x, ...)` and in `self.x[0] = ...`."""
    named_steps = [step for step in steps if step.opcode in dis.hasname or step.opname == "STORE_SUBSCR"]
    for step, following in pairwise(named_steps):
        if step.opname != "STORE_SUBSCR" and (following.opname == "STORE_SUBSCR" or _writes(following.argval)):
            yield step.argval
        if step.opname != "STORE_SUBSCR" and following.opname == "LOAD_ATTR" and "assign" in step.argval.lower():
            yield following.argval


def _writes(method_name: str) -> bool:
    return method_name.endswith("_") or method_name == "assign_value"


def _is_from_mindspore(own_class: type) -> bool:
    return own_class.__module__.startswith("mindspore.")
