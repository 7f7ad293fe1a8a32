"""Works out the sizes in a tree in which each parent's size is the product of its children's."""

from collections.abc import Mapping, Sequence
from math import prod

from hyperpar.errors import InvalidValueError

Children = Mapping[str, Sequence[str]]
"""Every node's children, by its name. A parent is listed before its children, so the root is first."""

Sizes = dict[str, int | None]
"""Every node's size, by its name. An open size is `None`."""


def multiply_up(children: Children, stated: Sizes) -> Sizes:
    """Gives a size to each parent whose children all have one.

    Args:
        children: The tree.
        stated: The sizes that the user gave.

    Returns:
        A copy of `stated`, with those parents' sizes filled in.

    Raises:
        InvalidValueError: A parent's stated size is not the product of its children's.
    """
    sizes = dict(stated)
    for name in reversed(list(children)):
        if not _has_sized_children(children, sizes, name):
            continue
        product = _product(sizes, children[name])
        if sizes[name] not in (None, product):
            raise InvalidValueError(
                f"group {name!r} has size {sizes[name]}, but its children give "
                f"{_describe_product(children, sizes, children[name])}; correct one, or leave the size of {name!r} open"
            )
        sizes[name] = product
    return sizes


def infer(children: Children, stated: Sizes, world_size: int) -> Sizes:
    """Works out every size from the root's. Each parent of known size determines one open child.

    Args:
        children: The tree.
        stated: The sizes that the user gave.
        world_size: The root's size.

    Returns:
        A copy of `stated`, with every size filled in.

    Raises:
        InvalidValueError: The sizes do not fit the world size, or too many of them are open.
    """
    sizes = multiply_up(children, stated)
    root = next(iter(children))
    if sizes[root] not in (None, world_size):
        raise InvalidValueError(
            f"the groups need {_describe_product(children, sizes, [root])} ranks, but the world has {world_size}; "
            "change the sizes, or set one to -1 to infer it"
        )
    sizes[root] = world_size

    # Parents come first, so each has its size by the time that it is reached.
    for parent in children:
        open_children = _open_children(children, sizes, parent)
        if len(open_children) > 1:
            leaves = _open_leaves(children, sizes, parent)
            raise InvalidValueError(f"only one size can be inferred, but these are all open: {', '.join(leaves)}")
        if open_children:
            [open_child] = open_children
            sizes[open_child] = _remaining_factor(children, sizes, parent, open_child)
    return sizes


def _remaining_factor(children: Children, sizes: Sizes, parent: str, open_child: str) -> int:
    siblings = [child for child in children[parent] if child != open_child]
    factor, remainder = divmod(sizes[parent] or 0, _product(sizes, siblings))
    if remainder:
        raise InvalidValueError(
            f"cannot infer the size of {open_child!r}: the {sizes[parent]} ranks of {parent!r} are not a multiple of "
            f"{_describe_product(children, sizes, siblings)}; change the sizes or the number of ranks"
        )
    return factor


def _product(sizes: Sizes, names: Sequence[str]) -> int:
    """Multiplies the sizes of some nodes, none of which is open."""
    return prod(sizes[name] or 0 for name in names)


def _open_children(children: Children, sizes: Sizes, name: str) -> list[str]:
    return [child for child in children[name] if sizes[child] is None]


def _has_sized_children(children: Children, sizes: Sizes, name: str) -> bool:
    """Says whether a node is a parent, and all of its children have sizes."""
    return bool(children[name]) and not _open_children(children, sizes, name)


def _open_leaves(children: Children, sizes: Sizes, name: str) -> list[str]:
    """Follows the open sizes down from a node, and returns the nodes at which they end."""
    leaves = []
    for child in _open_children(children, sizes, name):
        leaves += _open_leaves(children, sizes, child)
    return leaves or [name]


def _describe_product(children: Children, sizes: Sizes, names: Sequence[str]) -> str:
    """Returns text such as `tp 2 x dp 4 = 8`."""
    factors = _describe_factors(children, sizes, names)
    return f"{' x '.join(factors)} = {_product(sizes, names)}"


def _describe_factors(children: Children, sizes: Sizes, names: Sequence[str]) -> list[str]:
    """Names each node with its size, but puts a parent's children in its place if they all have sizes."""
    factors = []
    for name in names:
        if _has_sized_children(children, sizes, name):
            factors += _describe_factors(children, sizes, children[name])
        else:
            factors.append(f"{name} {sizes[name]}")
    return factors
