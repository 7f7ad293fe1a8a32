"""The process-group tree, which says how a job's ranks divide into groups."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hyperpar.errors import InvalidValueError
from hyperpar.groups.node import ProcessGroupNode, checked_size, is_integer
from hyperpar.groups.sizes import Sizes, infer, multiply_up

_FLAT_ROOT = "world"
_MAX_RANKS_DRAWN = 4


class _Spacing(NamedTuple):
    """How the groups of one node lie among the ranks."""

    size: int
    """The number of ranks in a group."""
    stride: int
    """The distance between neighbouring ranks of a group."""

    def ranks_from(self, first_rank: int) -> range:
        """Returns the ranks of the group that begins with `first_rank`."""
        return range(first_rank, first_rank + self.size * self.stride, self.stride)


class ProcessGroupConfig:
    """A tree that says how a job's ranks divide into groups. It is plain arithmetic, and needs no running job.

    The root is the whole job, and each parent's size is the product of its children's. The children are like the axes
    of a grid of their parent's ranks. The first child varies fastest, so its groups hold neighbouring ranks.

    A call that raises leaves the tree as it was.

    Args:
        root: The node that stands for the whole job.

    Raises:
        InvalidValueError: `root` is not a `ProcessGroupNode`.

    Examples:
        >>> config = ProcessGroupConfig(ProcessGroupNode("world"))
        >>> config.add_node(ProcessGroupNode("tp", 2), "world")
        >>> config.add_node(ProcessGroupNode("dp", -1), "world")
        >>> print(config.resolve(world_size=6))
        world (6): 0, 1, ..., 5
        ├── tp (2): 0, 1
        └── dp (3): 0, 2, 4
    """

    def __init__(self, root: ProcessGroupNode) -> None:
        _check_is_node(root)
        self._root = root.name
        self._nodes = {root.name: root}
        self._children: dict[str, list[str]] = {root.name: []}

    @classmethod
    def flat(cls, /, **sizes: int | None) -> "ProcessGroupConfig":
        """Makes a tree of axes under a root called `world`.

        Args:
            **sizes: Each axis and its size, in the order of a mesh: the last axis has neighbouring ranks. One size may
                be -1 or `None`, to be inferred.

        Returns:
            The tree.

        Raises:
            InvalidValueError: A size is invalid, or an axis is called `world`.

        Examples:
            >>> ProcessGroupConfig.flat(dp=2, tp=2).rank_groups("tp")
            [[0, 1], [2, 3]]
        """
        config = cls(ProcessGroupNode(_FLAT_ROOT))
        for name, size in reversed(sizes.items()):
            config.add_node(ProcessGroupNode(name, size), _FLAT_ROOT)
        config._store_parent_sizes(multiply_up(config._children, config._stated_sizes()))
        return config

    @classmethod
    def from_order(cls, order: str, /, **sizes: int | None) -> "ProcessGroupConfig":
        """Makes a tree of axes under a root called `world`, from an order string such as Megatron takes.

        Args:
            order: The axes, joined with `-`. The first has neighbouring ranks.
            **sizes: The axes' sizes, which default to 1. One may be -1 or `None`, to be inferred.

        Returns:
            The tree.

        Raises:
            InvalidValueError: The order is malformed, a size is invalid, or an axis whose size is not 1 is missing from
                the order.

        Examples:
            >>> ProcessGroupConfig.from_order("tp-dp-pp", tp=2, pp=4).mesh_axes()
            {'pp': 4, 'dp': 1, 'tp': 2}
        """
        names = _parse_order(order)
        unplaced = []
        for name, size in sizes.items():
            if name not in names and checked_size(name, size) != 1:
                unplaced.append(name)
        if unplaced:
            raise InvalidValueError(f"the order {order!r} has no place for {', '.join(unplaced)}; add to the order")

        slowest_first = {name: sizes.get(name, 1) for name in reversed(names)}
        return cls.flat(**slowest_first)

    def add_node(self, node: ProcessGroupNode, parent: ProcessGroupNode | str) -> None:
        """Adds a node as the last, and so the slowest, child of another.

        Args:
            node: The node to add.
            parent: A node of this tree, or its name.

        Raises:
            InvalidValueError: `node` is not a node, its name is taken, or the parent is not in the tree.
        """
        parent_name = parent.name if isinstance(parent, ProcessGroupNode) else parent
        self._check_has_node(parent_name)
        _check_is_node(node)
        if node.name in self._nodes:
            raise InvalidValueError(f"the tree already has a group {node.name!r}; give each group its own name")

        self._nodes[node.name] = node
        self._children[node.name] = []
        self._children[parent_name].append(node.name)

        # The products above the new node no longer hold.
        for name, other_node in self._nodes.items():
            if node.name in self._subtree(name):
                other_node._computed_size = None

    def get_node(self, name: str) -> ProcessGroupNode:
        """Looks a node up.

        Args:
            name: The node's name.

        Returns:
            The tree's own node, and not a copy.

        Raises:
            InvalidValueError: The tree has no such node.
        """
        self._check_has_node(name)
        return self._nodes[name]

    def group_names(self) -> list[str]:
        """Lists every node.

        Returns:
            Their names, in the order in which they were added. The root is first.
        """
        return list(self._nodes)

    def leaf_groups(self) -> list[str]:
        """Lists the nodes that have no children.

        Returns:
            Their names, in the order in which they were added.
        """
        return [name for name in self._nodes if self._is_leaf(name)]

    def leaves_of(self, name: str) -> list[str]:
        """Lists the mesh axes that a node's groups span.

        Args:
            name: The node's name.

        Returns:
            The leaves at or below the node, slowest first.

        Raises:
            InvalidValueError: The tree has no such node.
        """
        self._check_has_node(name)
        fastest_first = [below for below in self._subtree(name) if self._is_leaf(below)]
        return fastest_first[::-1]

    def set_leaf_group_sizes(self, sizes: Mapping[str, int | None], update_parent_sizes: bool = True) -> None:
        """Sets the sizes of some leaves.

        Args:
            sizes: The new sizes, by the leaves' names. -1 or `None` leaves a size open.
            update_parent_sizes: Whether to compute the parents' sizes now. A parent above an open size stays open.

        Raises:
            InvalidValueError: A name is not a leaf's, a size is invalid, or a parent's stated size would not be the
                product of its children's.
        """
        for name in sizes:
            self._check_has_node(name)
            if not self._is_leaf(name):
                raise InvalidValueError(f"group {name!r} is not a leaf; expected: {', '.join(self.leaf_groups())}")

        new_sizes = self._stated_sizes()
        for name, size in sizes.items():
            new_sizes[name] = checked_size(name, size)
        if update_parent_sizes:
            new_sizes = multiply_up(self._children, new_sizes)

        # Everything has been checked, so the tree may change now.
        for name in sizes:
            self._nodes[name].size = new_sizes[name]
        self._store_parent_sizes(new_sizes)

    def update_parent_sizes(self, verbose: bool = False) -> int:
        """Gives each parent the product of its children's sizes.

        Args:
            verbose: Whether to print the tree.

        Returns:
            The root's size.

        Raises:
            InvalidValueError: A leaf's size is open, or a parent's stated size is not the product of its children's.
        """
        sizes = self._complete_sizes()
        self._store_parent_sizes(sizes)
        if verbose:
            print(self.draw())
        return sizes[self._root]

    @property
    def world_size(self) -> int | None:
        """The number of ranks that the tree needs. It is `None` while a leaf's size is open."""
        if self._open_leaves():
            return None
        return self._complete_sizes()[self._root]

    def resolve(self, world_size: int) -> "ProcessGroupConfig":
        """Fits the tree to a job.

        Args:
            world_size: The number of ranks in the job.

        Returns:
            A copy of the tree, with the open size inferred.

        Raises:
            InvalidValueError: The sizes do not fit the world size, or too many of them are open.
        """
        if not is_integer(world_size) or world_size < 1:
            raise InvalidValueError(f"the world size must be a positive integer; found {world_size!r}")
        stated_sizes = self._stated_sizes()
        sizes = infer(self._children, stated_sizes, int(world_size))

        copy = type(self)(ProcessGroupNode(self._root))
        for name, children in self._children.items():
            # An inferred size counts as stated for a leaf only, so that the copy's parents still follow their leaves.
            size = sizes[name] if self._is_leaf(name) else stated_sizes[name]
            copy._nodes[name] = ProcessGroupNode(name, size)
            copy._children[name] = list(children)
        copy._store_parent_sizes(sizes)
        return copy

    def mesh_axes(self) -> dict[str, int]:
        """Describes the tree's leaves as the axes of a mesh.

        Returns:
            Each leaf's size by its name, slowest first, which is the order that frameworks' meshes take.

        Raises:
            InvalidValueError: A leaf's size is open, or the sizes contradict one another.
        """
        sizes = self._complete_sizes()
        return {leaf: sizes[leaf] for leaf in self.leaves_of(self._root)}

    def rank_groups(self, name: str) -> list[list[int]]:
        """Lists all the groups of one node.

        Args:
            name: The node's name.

        Returns:
            Each group's ranks, ascending. The groups are ordered by their first ranks.

        Raises:
            InvalidValueError: The tree has no such node, a leaf's size is open, or the sizes contradict one another.
        """
        spacings = self._spacings()
        self._check_has_node(name)
        spacing = spacings[name]
        world_size = spacings[self._root].size

        # Each run of `size * stride` consecutive ranks holds `stride` groups, which are interleaved.
        groups = []
        for run_start in range(0, world_size, spacing.size * spacing.stride):
            for first_rank in range(run_start, run_start + spacing.stride):
                groups.append(list(spacing.ranks_from(first_rank)))
        return groups

    def group_of(self, name: str, rank: int) -> list[int]:
        """Finds the group of one node that holds a rank.

        Args:
            name: The node's name.
            rank: A rank of the job.

        Returns:
            The group's ranks, ascending.

        Raises:
            InvalidValueError: The tree has no such node or rank, a leaf's size is open, or the sizes contradict one
                another.

        Examples:
            >>> ProcessGroupConfig.flat(dp=3, tp=2).group_of("dp", rank=3)
            [1, 3, 5]
        """
        spacings = self._spacings()
        self._check_has_node(name)
        spacing = spacings[name]
        position = self.coordinates(rank)[name]
        return list(spacing.ranks_from(rank - position * spacing.stride))

    def coordinates(self, rank: int) -> dict[str, int]:
        """Finds a rank's position in each of its groups.

        Args:
            rank: A rank of the job.

        Returns:
            The position, by the name of every node.

        Raises:
            InvalidValueError: The tree has no such rank, a leaf's size is open, or the sizes contradict one another.

        Examples:
            >>> ProcessGroupConfig.flat(dp=3, tp=2).coordinates(4)
            {'world': 4, 'tp': 0, 'dp': 2}
        """
        spacings = self._spacings()
        world_size = spacings[self._root].size
        if not is_integer(rank) or not 0 <= rank < world_size:
            raise InvalidValueError(f"expected a rank from 0 to {world_size - 1}; found {rank!r}")
        return {name: int(rank) // spacing.stride % spacing.size for name, spacing in spacings.items()}

    def draw(self) -> str:
        """Draws the tree, even if it is unfinished or wrong.

        Returns:
            A line for each node, with its size. Once all sizes are known, it also has the ranks of the first group.
        """
        try:
            spacings = self._spacings()
        except InvalidValueError:
            labels = {name: f"{name} ({node.size or '?'})" for name, node in self._nodes.items()}
        else:
            labels = {name: f"{name} {_describe_first_group(spacing)}" for name, spacing in spacings.items()}
        return "\n".join([labels[self._root], *self._draw_children(self._root, labels, indent="")])

    def __str__(self) -> str:
        return self.draw()

    def __repr__(self) -> str:
        axes = ", ".join(f"{leaf}={self._nodes[leaf].size}" for leaf in self.leaves_of(self._root))
        return f"<ProcessGroupConfig {axes}>"

    def _draw_children(self, parent: str, labels: Mapping[str, str], indent: str) -> Iterator[str]:
        children = self._children[parent]
        for child in children:
            is_last = child == children[-1]
            connector = "└── " if is_last else "├── "
            continuation = "    " if is_last else "│   "
            yield indent + connector + labels[child]
            yield from self._draw_children(child, labels, indent + continuation)

    def _check_has_node(self, name: str) -> None:
        if not isinstance(name, str) or name not in self._nodes:
            raise InvalidValueError(f"there is no group {name!r}; the tree has: {', '.join(self._nodes)}")

    def _is_leaf(self, name: str) -> bool:
        return not self._children[name]

    def _subtree(self, name: str) -> Iterator[str]:
        """Yields a node and all below it, depth first."""
        yield name
        for child in self._children[name]:
            yield from self._subtree(child)

    def _stated_sizes(self) -> Sizes:
        return {name: node._stated_size for name, node in self._nodes.items()}

    def _store_parent_sizes(self, sizes: Mapping[str, int | None]) -> None:
        for name, node in self._nodes.items():
            node._computed_size = None if self._is_leaf(name) else sizes[name]

    def _open_leaves(self) -> list[str]:
        return [leaf for leaf in self.leaf_groups() if self._nodes[leaf]._stated_size is None]

    def _complete_sizes(self) -> dict[str, int]:
        """Returns every node's size, or raises if one is open."""
        open_leaves = self._open_leaves()
        if open_leaves:
            raise InvalidValueError(
                f"these groups have no size yet: {', '.join(open_leaves)}. "
                "Call set_leaf_group_sizes, or use the copy that resolve(world_size) returns"
            )
        sizes = multiply_up(self._children, self._stated_sizes())
        return {name: size for name, size in sizes.items() if size is not None}

    def _spacings(self) -> dict[str, _Spacing]:
        sizes = self._complete_sizes()
        strides = {self._root: 1}
        for parent, children in self._children.items():
            # The first child steps as its parent does. Each later one steps over all the children before it.
            stride = strides[parent]
            for child in children:
                strides[child] = stride
                stride *= sizes[child]
        return {name: _Spacing(sizes[name], strides[name]) for name in self._nodes}


def _check_is_node(node: ProcessGroupNode) -> None:
    if not isinstance(node, ProcessGroupNode):
        raise InvalidValueError(f"expected a ProcessGroupNode(name, size), found {node!r}")


def _parse_order(order: str) -> list[str]:
    if isinstance(order, str):
        names = [name.strip() for name in order.split("-")]
        are_distinct = len(set(names)) == len(names)
        if all(names) and are_distinct:
            return names
    raise InvalidValueError(f"expected distinct names joined by '-', such as 'tp-dp-pp'; found {order!r}")


def _describe_first_group(spacing: _Spacing) -> str:
    ranks = spacing.ranks_from(0)
    if spacing.size <= _MAX_RANKS_DRAWN:
        shown = ", ".join(str(rank) for rank in ranks)
    else:
        shown = f"{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}"
    return f"({spacing.size}): {shown}"
