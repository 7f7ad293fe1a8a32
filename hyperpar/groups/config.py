"""The process-group tree. Siblings are orthogonal, and the first child varies fastest."""

from collections.abc import Iterator, Mapping
from math import prod

from hyperpar.errors import InvalidValueError
from hyperpar.groups.node import ProcessGroupNode, checked_size, is_integer
from hyperpar.groups.sizes import Sizes, infer, multiply_up


class ProcessGroupConfig:
    """How a job's ranks divide into groups. A call that raises leaves the tree as it was."""

    def __init__(self, root: ProcessGroupNode) -> None:
        self._root = _checked_node(root).name
        self._nodes = {root.name: root}
        self._children: dict[str, list[str]] = {root.name: []}

    @classmethod
    def flat(cls, /, **sizes: int | None) -> "ProcessGroupConfig":
        """Axes under a root called `world`, written as in a mesh: the last has neighbouring ranks."""
        config = cls(ProcessGroupNode("world"))
        for name, size in reversed(sizes.items()):
            config.add_node(ProcessGroupNode(name, size), "world")
        config._store(multiply_up(config._children, config._stated()))
        return config

    @classmethod
    def from_order(cls, order: str, /, **sizes: int | None) -> "ProcessGroupConfig":
        """Megatron's order string, in which the first axis has neighbouring ranks. Sizes default to 1."""
        names = [name.strip() for name in order.split("-")] if isinstance(order, str) else [""]
        if not all(names) or len(set(names)) != len(names):
            raise InvalidValueError(f"expected distinct names joined by '-', such as 'tp-dp-pp'; found {order!r}")
        if absent := [name for name, size in sizes.items() if name not in names and checked_size(name, size) != 1]:
            raise InvalidValueError(f"the order {order!r} has no place for {', '.join(absent)}; add to the order")
        return cls.flat(**{name: sizes.get(name, 1) for name in reversed(names)})

    def add_node(self, node: ProcessGroupNode, parent: ProcessGroupNode | str) -> None:
        """Adds `node` as the last, and so the slowest, child of `parent`."""
        parent_name = self.get_node(parent.name if isinstance(parent, ProcessGroupNode) else parent).name
        if _checked_node(node).name in self._nodes:
            raise InvalidValueError(f"the tree already has a group {node.name!r}; give each group its own name")
        self._nodes[node.name], self._children[node.name] = node, []
        self._children[parent_name].append(node.name)
        for name, other in self._nodes.items():
            if node.name in self._descend(name):
                other._computed = None

    def get_node(self, name: str) -> ProcessGroupNode:
        if not isinstance(name, str) or name not in self._nodes:
            raise InvalidValueError(f"there is no group {name!r}; the tree has: {', '.join(self._nodes)}")
        return self._nodes[name]

    def group_names(self) -> list[str]:
        """Every node, in order of insertion, so the root is first."""
        return list(self._nodes)

    def leaf_groups(self) -> list[str]:
        """The leaves, in order of insertion."""
        return [name for name, children in self._children.items() if not children]

    def leaves_of(self, name: str) -> list[str]:
        """The mesh axes that a group spans, slowest first."""
        return [leaf for leaf in self._descend(self.get_node(name).name) if not self._children[leaf]][::-1]

    def set_leaf_group_sizes(self, sizes: Mapping[str, int | None], update_parent_sizes: bool = True) -> None:
        """Sets the sizes of the leaves named. A parent above an open size stays open."""
        for name in sizes:
            if self._children[self.get_node(name).name]:
                raise InvalidValueError(f"group {name!r} is not a leaf; expected: {', '.join(self.leaf_groups())}")
        stated = self._stated() | {name: checked_size(name, size) for name, size in sizes.items()}
        computed = multiply_up(self._children, stated) if update_parent_sizes else stated
        for name in sizes:
            self._nodes[name].size = stated[name]
        self._store(computed)

    def update_parent_sizes(self, verbose: bool = False) -> int:
        """Gives each parent the product of its children's sizes, and returns the root's. `verbose` prints the tree."""
        sizes = self._sizes()
        self._store(dict(sizes))
        if verbose:
            print(self.draw())
        return sizes[self._root]

    @property
    def world_size(self) -> int | None:
        """None while a leaf's size is open."""
        return None if self._open_leaves() else self._sizes()[self._root]

    def resolve(self, world_size: int) -> "ProcessGroupConfig":
        """A copy for a job of `world_size` ranks, with the open size inferred."""
        if not is_integer(world_size) or world_size < 1:
            raise InvalidValueError(f"the world size must be a positive integer; found {world_size!r}")
        stated = self._stated()
        sizes = infer(self._children, stated, int(world_size))
        copy = type(self)(ProcessGroupNode(self._root))
        copy._children = {name: list(children) for name, children in self._children.items()}
        copy._nodes = {
            name: ProcessGroupNode(name, stated[name] if children else sizes[name])
            for name, children in self._children.items()
        }
        copy._store(sizes)
        return copy

    def mesh_axes(self) -> dict[str, int]:
        """The leaves and their sizes, slowest first, as `DeviceMesh` and `jax.sharding.Mesh` take them."""
        sizes = self._sizes()
        return {leaf: sizes[leaf] for leaf in self.leaves_of(self._root)}

    def rank_groups(self, name: str) -> list[list[int]]:
        """Every group of this name, ordered by first rank."""
        size, stride = self._spans()[self.get_node(name).name]
        block = size * stride
        return [
            list(range(start + offset, start + block, stride))
            for start in range(0, self._sizes()[self._root], block)
            for offset in range(stride)
        ]

    def group_of(self, name: str, rank: int) -> list[int]:
        """The ranks, ascending, of the group of this name that holds `rank`."""
        size, stride = self._spans()[self.get_node(name).name]
        index = self.coordinates(rank)[name]
        first = rank - index * stride
        return list(range(first, first + size * stride, stride))

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's index within its group, for every node."""
        spans = self._spans()
        world_size = spans[self._root][0]
        if not is_integer(rank) or not 0 <= rank < world_size:
            raise InvalidValueError(f"expected a rank from 0 to {world_size - 1}; found {rank!r}")
        return {name: int(rank) // stride % size for name, (size, stride) in spans.items()}

    def draw(self) -> str:
        """The tree with its sizes and, once they are all known, the ranks of each node's first group."""
        try:
            spans = self._spans()
        except InvalidValueError:  # a drawing helps most when the tree is unfinished or wrong
            spans = {}

        def lines(name: str, lead: str, indent: str) -> Iterator[str]:
            detail = _describe_span(*spans[name]) if spans else f"({self._nodes[name].size or '?'})"
            yield f"{lead}{name} {detail}"
            for child in self._children[name]:
                branch, below = ("└── ", "    ") if child == self._children[name][-1] else ("├── ", "│   ")
                yield from lines(child, indent + branch, indent + below)

        return "\n".join(lines(self._root, "", ""))

    def __str__(self) -> str:
        return self.draw()

    def __repr__(self) -> str:
        axes = ", ".join(f"{leaf}={self._nodes[leaf].size}" for leaf in self.leaves_of(self._root))
        return f"<ProcessGroupConfig {axes}>"

    def _descend(self, name: str) -> Iterator[str]:
        yield name
        for child in self._children[name]:
            yield from self._descend(child)

    def _stated(self) -> Sizes:
        return {name: node._stated for name, node in self._nodes.items()}

    def _store(self, sizes: Sizes) -> None:
        for name, node in self._nodes.items():
            node._computed = sizes[name] if self._children[name] else None

    def _open_leaves(self) -> list[str]:
        return [leaf for leaf in self.leaf_groups() if self._nodes[leaf]._stated is None]

    def _sizes(self) -> dict[str, int]:
        if open_leaves := self._open_leaves():
            raise InvalidValueError(
                f"these groups have no size yet: {', '.join(open_leaves)}. "
                "Call set_leaf_group_sizes, or use the copy that resolve(world_size) returns"
            )
        return {name: size for name, size in multiply_up(self._children, self._stated()).items() if size}

    def _spans(self) -> dict[str, tuple[int, int]]:
        """Each node's size, and the distance between neighbours in one of its groups."""
        sizes, strides = self._sizes(), {self._root: 1}
        for name, children in self._children.items():
            for position, child in enumerate(children):
                strides[child] = strides[name] * prod(sizes[faster] for faster in children[:position])
        return {name: (sizes[name], strides[name]) for name in self._nodes}


def _checked_node(node: ProcessGroupNode) -> ProcessGroupNode:
    if not isinstance(node, ProcessGroupNode):
        raise InvalidValueError(f"expected a ProcessGroupNode(name, size), found {node!r}")
    return node


def _describe_span(size: int, stride: int) -> str:
    ranks = range(0, size * stride, stride)
    shown = list(ranks) if size <= 4 else [ranks[0], ranks[1], "...", ranks[-1]]
    return f"({size}): {', '.join(map(str, shown))}"
