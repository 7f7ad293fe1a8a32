"""A Cell's parameters and buffers, named by attribute path."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import nn
from mindspore.experimental import optim

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch
from hyperpar_mindspore import auto_parallel, internals
from hyperpar_mindspore.names import WRAPPED_ATTRIBUTES
from hyperpar_mindspore.wrappers import is_built_in_wrapper

_EXTRA_STATE = "_extra_state"
_SEQUENCES = frozenset({list, tuple, ms.ParameterTuple})
_OPTIMIZERS = (nn.Optimizer, optim.Optimizer)


class _Placed(NamedTuple):
    prefix: str
    """What the paths of the Cell's tensors start with."""
    cell: Any
    children: Mapping[str, Any]
    sequences: Mapping[str, Any]
    """Its attributes that are lists or tuples, and not empty."""
    is_wrapper: bool


def is_optimizer(value: Any) -> bool:
    return isinstance(value, _OPTIMIZERS)


def named_parameters(root: Any) -> Iterator[tuple[str, Any]]:
    """Each parameter of a Cell once, under the first of its paths."""
    seen_ids: set[int] = set()
    for path, tensor in tensors_of(root).items():
        if isinstance(tensor, ms.Parameter) and id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            yield path, tensor


def tensors_of(root: Any) -> dict[str, Any]:
    """A Cell's parameters and persistent buffers, under each of their paths."""
    return _tensors_by_path(list(_walk(root, "")))


def cells_of(root: Any) -> dict[str, Any]:
    """A Cell and those inside it, by path; nothing for any other object. A wrapper gives way to what it wraps."""
    if not isinstance(root, nn.Cell):
        return {}
    return {placed.prefix.removesuffix("."): placed.cell for placed in _walk(root, "")}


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
    compiled_cells = [placed.cell for placed in cells if placed.cell.parameter_layout_dict]
    if compiled_cells:
        children.update(auto_parallel.views(children, compiled_cells, rank, world_size))

    extra_state_owners = {own.prefix + _EXTRA_STATE: own.cell for own in cells if _has_extra_state(own.cell)}
    for path, cell in extra_state_owners.items():
        children[path] = cell.get_extra_state()
    for placed in cells:
        if placed.children or placed.sequences:
            for name, optimizer in _optimizers_among(placed.children, placed.sequences).items():
                children[placed.prefix + name] = optimizer

    def rebuild(loaded: dict[Any, Any]) -> Any:
        for path, cell in extra_state_owners.items():
            if path in loaded:
                cell.set_extra_state(loaded[path])
        # A compiled graph holds a buffer's old values as constants.
        if has_buffers:
            internals.forget_compiled_graphs()
        return root

    return Branch(children, rebuild)


def held_optimizers(cell: Any) -> dict[str, Any]:
    """The optimizers that are a Cell's children, and any others that it keeps in a plain list or tuple."""
    return _optimizers_among(internals.own_cells(cell), _sequences_of(cell))


def _optimizers_among(children: Mapping[str, Any], sequences: Mapping[str, Any]) -> dict[str, Any]:
    optimizers = {name: child for name, child in children.items() if is_optimizer(child)}
    for name, items in sequences.items():
        for position, item in enumerate(items if is_optimizer(items[0]) else ()):
            if is_optimizer(item) and not any(item is known for known in optimizers.values()):
                optimizers[f"{name}.{position}"] = item
    return optimizers


def _has_extra_state(cell: Any) -> bool:
    return type(cell).get_extra_state is not nn.Cell.get_extra_state


def _walk(
    cell: Any, prefix: str, ancestor_ids: tuple[int, ...] = (), wrapped: Collection[str] | None = None
) -> Iterator[_Placed]:
    """A Cell and all inside it but optimizers. A shared Cell appears under each of its paths.

    `wrapped` names the children that add nothing to a path. By default, they are those that the Cell only wraps.
    """
    if id(cell) in ancestor_ids:
        return
    children = internals.own_cells(cell)
    if wrapped is None:
        candidates = children.keys() & WRAPPED_ATTRIBUTES
        wrapped = _wrapped_names(cell, candidates, ancestor_ids) if candidates else ()
    yield _Placed(prefix, cell, children, _sequences_of(cell), bool(wrapped))
    for name, child in children.items():
        if not is_optimizer(child):
            child_prefix = prefix if name in wrapped else f"{prefix}{name}."
            yield from _walk(child, child_prefix, (*ancestor_ids, id(cell)))


def _wrapped_names(cell: Any, candidates: set[str], ancestor_ids: tuple[int, ...]) -> set[str]:
    built_in = {name for name in candidates if is_built_in_wrapper(cell, name)}
    # A program's own wrapper says what it is with `auto_prefix=False`, as MindSpore asks it to.
    if candidates == built_in or internals.adds_prefixes(cell):
        return built_in
    try:
        _tensors_by_path(list(_walk(cell, "", ancestor_ids, candidates)))
    except InvalidValueError:
        return built_in  # only the child's name tells two tensors apart
    return candidates


def _sequences_of(cell: Any) -> dict[str, Any]:
    return {name: items for name, items in vars(cell).items() if type(items) in _SEQUENCES and items}


def _tensors_by_path(cells: list[_Placed]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}

    def add(path: str, tensor: Any) -> None:
        if tensors.setdefault(path, tensor) is not tensor:
            raise InvalidValueError(f"two different tensors of a Cell have the path {path!r}; rename one attribute")

    # These count only if no ordinary Cell has registered the same tensor.
    candidates: list[tuple[str, Any]] = []
    for prefix, cell, _, sequences, is_wrapper in cells:
        registered = {**internals.own_parameters(cell), **internals.own_persistent_buffers(cell)}
        for name, tensor in registered.items():
            # A wrapper registers the weights of the network that it wraps a second time.
            if is_wrapper:
                candidates.append((prefix + name, tensor))
            else:
                add(prefix + name, tensor)
        if sequences:
            candidates.extend(_listed_parameters(cell, sequences, prefix))

    registered_ids = set(map(id, tensors.values()))
    for path, tensor in candidates:
        if id(tensor) not in registered_ids:
            add(path, tensor)
    return tensors


def _listed_parameters(cell: Any, sequences: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Parameters in a list or tuple attribute, with which MindSpore computes although it has not registered them.

    It registers those of a `ParameterTuple`, but by their own names, so that one may push out another.
    """
    for name, items in sequences.items():
        if isinstance(items[0], ms.Parameter):
            is_plain = type(items) in (list, tuple)
            registered_ids = set() if is_plain else set(map(id, internals.own_parameters(cell).values()))
            for position, item in enumerate(items):
                if isinstance(item, ms.Parameter) and id(item) not in registered_ids:
                    yield f"{prefix}{name}.{position}", item
