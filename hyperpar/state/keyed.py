"""Names the children of a `KeyedBranch`, and joins those that are parts of one tensor."""

from collections.abc import Sequence

from hyperpar.platform.keyed import KeyedView
from hyperpar.state.nodes import TensorNode
from hyperpar.state.paths import Position, key_text


def keyed_position(branch: Position, key: str) -> Position:
    """The place of a key: in the container that holds the branch, or in one further out.

    The way there ends at a number, such as that of a model chunk, since numbers differ between layouts. It also ends
    where the key begins to repeat it, as `optimizer.state.weight` does within `optimizer`.
    """
    position = Position()
    for kind, step in branch.path[:-1]:
        text = key_text(step)
        if text.isdecimal() or key.startswith(f"{text}."):
            break
        position = position.child(kind, step)
    return position.child("dict", key)


def join_keyed(nodes: Sequence[TensorNode]) -> list[TensorNode]:
    """The same nodes, in which the keyed views that have one name have become one."""
    others = []
    views_by_name: dict[str, list[KeyedView]] = {}
    for node in nodes:
        if isinstance(node.view, KeyedView):
            views_by_name.setdefault(node.name, []).append(node.view)
        else:
            others.append(node)
    joined = [TensorNode(name, None, first.joined(rest)) for name, (first, *rest) in views_by_name.items()]
    return joined + others
