"""Works out the sizes in a tree in which each parent's size is the product of its children's."""

from collections.abc import Mapping, Sequence
from math import prod

from hyperpar.errors import InvalidValueError

Children = Mapping[str, Sequence[str]]
"""Every node's children, with parents listed before them."""

Sizes = dict[str, int | None]


def multiply_up(children: Children, stated: Sizes) -> Sizes:
    """Fills in each parent whose children all have sizes, and checks those that were stated."""
    sizes = dict(stated)
    for name in reversed(list(children)):
        factors = [sizes[child] or 0 for child in children[name]]
        if factors and all(factors):
            if sizes[name] not in (None, prod(factors)):
                raise InvalidValueError(
                    f"group {name!r} has size {sizes[name]}, but its children give "
                    f"{_arithmetic(children, sizes, children[name])}; correct one, or leave the size of {name!r} open"
                )
            sizes[name] = prod(factors)
    return sizes


def infer(children: Children, stated: Sizes, world_size: int) -> Sizes:
    """Every size, given the root's. Each parent of known size determines one open child."""
    sizes = multiply_up(children, stated)
    root = next(iter(children))
    if sizes[root] not in (None, world_size):
        raise InvalidValueError(
            f"the groups need {_arithmetic(children, sizes, [root])} ranks, but the world has {world_size}; "
            "change the sizes, or set one to -1 to infer it"
        )
    sizes[root] = world_size
    for name, members in children.items():
        open_members = [child for child in members if sizes[child] is None]
        if len(open_members) > 1:
            leaves = [leaf for child in open_members for leaf in _open_leaves(children, sizes, child)]
            raise InvalidValueError(f"only one size can be inferred, but these are all open: {', '.join(leaves)}")
        if open_members:
            known = [child for child in members if child not in open_members]
            quotient, remainder = divmod(sizes[name] or 0, prod(sizes[child] or 0 for child in known))
            if remainder:
                raise InvalidValueError(
                    f"cannot infer the size of {open_members[0]!r}: the {sizes[name]} ranks of {name!r} are not a "
                    f"multiple of {_arithmetic(children, sizes, known)}; change the sizes or the number of ranks"
                )
            sizes[open_members[0]] = quotient
    return sizes


def _open_leaves(children: Children, sizes: Sizes, name: str) -> list[str]:
    below = [leaf for child in children[name] if sizes[child] is None for leaf in _open_leaves(children, sizes, child)]
    return below or [name]


def _arithmetic(children: Children, sizes: Sizes, names: Sequence[str]) -> str:
    """`tp 2 x dp 4 = 8`, down to the leaves where they have sizes."""

    def factors(name: str) -> list[str]:
        if children[name] and all(sizes[child] for child in children[name]):
            return [factor for child in children[name] for factor in factors(child)]
        return [f"{name} {sizes[name]}"]

    terms = [factor for name in names for factor in factors(name)]
    return f"{' x '.join(terms)} = {prod(sizes[name] or 0 for name in names)}"
