"""A Cell's parameters and buffers, named by attribute path."""

from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.experimental import optim
from mindspore.mint import distributed
from mindspore.parallel import nn as parallel_nn
from mindspore.parallel.auto_parallel import AutoParallel

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar_mindspore import internals, sharding
from hyperpar_mindspore.tensors import MindSporeView

_EXTRA_STATE = "_extra_state"
_WRAPPED_ATTRIBUTES = ("network", "_network", "_backbone")
_WRAPPERS = (
    nn.TrainOneStepCell,
    nn.WithLossCell,
    nn.WithEvalCell,
    AutoParallel,
    parallel_nn.Pipeline,
    parallel_nn.GradAccumulation,
    parallel_nn.MicroBatchInterleaved,
)

Cells = list[tuple[str, Any]]


def is_optimizer(value: Any) -> bool:
    return isinstance(value, nn.Optimizer | optim.Optimizer)


def named_parameters(root: Any) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, tensor in _tensors(list(_walk(root, ""))).items():
        if isinstance(tensor, ms.Parameter) and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def expand(root: Any, rank: int, world_size: int) -> Branch:
    cells = list(_walk(root, ""))
    children = _tensors(cells)
    has_buffers = not all(isinstance(tensor, ms.Parameter) for tensor in children.values())
    if compiled := [cell for _, cell in cells if cell.parameter_layout_dict]:
        children |= _auto_parallel_views(children, compiled, rank, world_size)
    with_extras = {
        prefix + _EXTRA_STATE: cell
        for prefix, cell in cells
        if type(cell).get_extra_state is not nn.Cell.get_extra_state
    }
    children |= {name: cell.get_extra_state() for name, cell in with_extras.items()}
    children |= {
        prefix + name: child
        for prefix, cell in cells
        for name, child in internals.own_cells(cell).items()
        if is_optimizer(child)
    }

    def rebuild(loaded: dict[Any, Any]) -> Any:
        for name in with_extras.keys() & loaded.keys():
            with_extras[name].set_extra_state(loaded[name])
        if has_buffers:
            internals.forget_compiled_graphs()
        return root

    return Branch(children, rebuild)


def _walk(cell: Any, prefix: str, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """(prefix, cell) pairs. A shared Cell appears under each of its paths."""
    if id(cell) in ancestors:
        return
    yield prefix, cell
    for name, child in internals.own_cells(cell).items():
        if is_optimizer(child):
            continue
        wrapped = name in _WRAPPED_ATTRIBUTES and isinstance(cell, _WRAPPERS)
        yield from _walk(child, prefix if wrapped else f"{prefix}{name}.", (*ancestors, id(cell)))


def _tensors(cells: Cells) -> dict[str, Any]:
    found: dict[str, Any] = {}
    unless_found: list[tuple[str, Any]] = []

    def add(name: str, tensor: Any) -> None:
        if found.setdefault(name, tensor) is not tensor:
            raise InvalidValueError(f"two different tensors of a Cell have the path {name!r}; rename one attribute")

    for prefix, cell in cells:
        for name, tensor in {**internals.own_parameters(cell), **internals.own_persistent_buffers(cell)}.items():
            if isinstance(cell, _WRAPPERS):  # it lists the network's weights again
                unless_found.append((prefix + name, tensor))
            else:
                add(prefix + name, tensor)
        for name, items in vars(cell).items():  # MindSpore computes with these, but does not register them
            if type(items) in (list, tuple) and items and isinstance(items[0], ms.Parameter):
                listed = [(at, item) for at, item in enumerate(items) if isinstance(item, ms.Parameter)]
                unless_found += [(f"{prefix}{name}.{at}", item) for at, item in listed]
    registered = set(map(id, found.values()))
    for name, tensor in unless_found:
        if id(tensor) not in registered:
            add(name, tensor)
    return found


def _auto_parallel_views(tensors: dict[str, Any], compiled: list[Any], rank: int, world_size: int) -> dict[str, Any]:
    entries = dict(ChainMap(*(cell.parameter_layout_dict for cell in compiled)))
    in_graph = {name for cell in compiled for name in cell.parallel_parameter_name_list or ()}
    members_of = cache(distributed.get_process_group_ranks)
    owners: dict[str, Any] = {}
    views = {}
    for path, tensor in tensors.items():
        if not isinstance(tensor, ms.Parameter) or getattr(tensor, "layout", None) is not None:
            continue
        try:
            if tensor.name in entries and owners.setdefault(tensor.name, tensor) is not tensor:
                raise InvalidValueError(f"another parameter is named {tensor.name!r} too; give each its own name")
            if internals.is_copy_from_another_stage(tensor):
                placement = sharding.absent(internals.declared_shape(tensor))
            elif tensor.name in entries:
                placement = sharding.from_compiled(entries[tensor.name], tensor.shape, rank, world_size, members_of)
            elif not (tensor.sliced or tensor.name in in_graph) and _is_pipelined(entries, world_size):
                placement = sharding.absent(tensor.shape)  # another stage trains it; the values here are stale
            else:
                continue
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidValueError(f"cannot place {path!r} by its Cell's parameter_layout_dict: {error}") from error
        views[path] = MindSporeView(tensor, placement)
    return views


def _is_pipelined(entries: dict[str, Any], world_size: int) -> bool:
    return next((sharding.stage_size(entry) < world_size for entry in entries.values() if entry[0]), False)
