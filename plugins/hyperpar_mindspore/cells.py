"""A Cell's parameters and buffers, named by attribute path."""

from collections.abc import Iterator
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.experimental import optim
from mindspore.parallel import nn as parallel_nn
from mindspore.parallel.auto_parallel import AutoParallel

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar_mindspore import auto_parallel, internals

_EXTRA_STATE = "_extra_state"

# A wrapper keeps the real network in one of these attributes, which adds nothing to a path.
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

PrefixedCells = list[tuple[str, Any]]
"""Cells, each with the prefix of its tensors' paths."""


def is_optimizer(value: Any) -> bool:
    return isinstance(value, nn.Optimizer | optim.Optimizer)


def named_parameters(root: Any) -> Iterator[tuple[str, Any]]:
    """Each parameter of a Cell once, under the first of its paths."""
    seen_ids: set[int] = set()
    for path, tensor in _tensors_by_path(list(_walk(root, ""))).items():
        if isinstance(tensor, ms.Parameter) and id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            yield path, tensor


def expand(root: Any, rank: int, world_size: int) -> Branch:
    """Takes a Cell apart.

    Args:
        root: The Cell.
        rank: This process's rank.
        world_size: The number of ranks in the job.

    Returns:
        The tensors, extra state and optimizers of the Cell and of those inside it, by path.

    Raises:
        InvalidValueError: If two tensors have one path, or an auto-parallel parameter cannot be placed.
    """
    cells = list(_walk(root, ""))
    children = _tensors_by_path(cells)
    has_buffers = not all(isinstance(tensor, ms.Parameter) for tensor in children.values())
    compiled_cells = [cell for _, cell in cells if cell.parameter_layout_dict]
    if compiled_cells:
        children.update(auto_parallel.views(children, compiled_cells, rank, world_size))

    extra_state_owners = {prefix + _EXTRA_STATE: cell for prefix, cell in cells if _has_extra_state(cell)}
    for path, cell in extra_state_owners.items():
        children[path] = cell.get_extra_state()
    for prefix, cell in cells:
        for name, child in internals.own_cells(cell).items():
            if is_optimizer(child):
                children[prefix + name] = child

    def rebuild(loaded: dict[Any, Any]) -> Any:
        for path, cell in extra_state_owners.items():
            if path in loaded:
                cell.set_extra_state(loaded[path])
        # A compiled graph holds a buffer's old values as constants.
        if has_buffers:
            internals.forget_compiled_graphs()
        return root

    return Branch(children, rebuild)


def _has_extra_state(cell: Any) -> bool:
    return type(cell).get_extra_state is not nn.Cell.get_extra_state


def _walk(cell: Any, prefix: str, ancestor_ids: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A Cell and all inside it but optimizers, with their prefixes. A shared Cell appears under each of its paths."""
    if id(cell) in ancestor_ids:
        return
    yield prefix, cell
    for name, child in internals.own_cells(cell).items():
        if is_optimizer(child):
            continue
        is_wrapped = name in _WRAPPED_ATTRIBUTES and isinstance(cell, _WRAPPERS)
        child_prefix = prefix if is_wrapped else f"{prefix}{name}."
        yield from _walk(child, child_prefix, (*ancestor_ids, id(cell)))


def _tensors_by_path(cells: PrefixedCells) -> dict[str, Any]:
    tensors: dict[str, Any] = {}

    def add(path: str, tensor: Any) -> None:
        if tensors.setdefault(path, tensor) is not tensor:
            raise InvalidValueError(f"two different tensors of a Cell have the path {path!r}; rename one attribute")

    # These count only if no ordinary Cell has registered the same tensor.
    candidates: list[tuple[str, Any]] = []
    for prefix, cell in cells:
        # A wrapper registers the weights of the network that it wraps a second time.
        is_wrapper = isinstance(cell, _WRAPPERS)
        registered = {**internals.own_parameters(cell), **internals.own_persistent_buffers(cell)}
        for name, tensor in registered.items():
            if is_wrapper:
                candidates.append((prefix + name, tensor))
            else:
                add(prefix + name, tensor)
        candidates.extend(_listed_parameters(cell, prefix))

    registered_ids = set(map(id, tensors.values()))
    for path, tensor in candidates:
        if id(tensor) not in registered_ids:
            add(path, tensor)
    return tensors


def _listed_parameters(cell: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Parameters in a plain list or tuple attribute. MindSpore computes with them, but does not register them."""
    for name, items in vars(cell).items():
        if type(items) in (list, tuple) and items and isinstance(items[0], ms.Parameter):
            for position, item in enumerate(items):
                if isinstance(item, ms.Parameter):
                    yield f"{prefix}{name}.{position}", item
