"""Records whose tensors a state of several frameworks holds, so that a load can make the ones that its target lacks."""

from collections.abc import Iterator

from hyperpar.metadata import Origin
from hyperpar.platform.dispatch import Dispatcher, main_platform_name
from hyperpar.state.containers import container_kind, is_model
from hyperpar.state.nodes import ContainerNode, Node, OpenNode, ParentNode, TensorNode
from hyperpar.state.paths import Path, Position


def minority_origins(root: Node, dispatcher: Dispatcher) -> dict[str, Origin]:
    """An origin for each tensor that is not the main platform's. The rest need none, and there may be thousands."""
    platform_names = dispatcher.owner_names()
    if len(platform_names) <= 1:
        return {}
    main_name = main_platform_name(platform_names)

    def origins(node: Node, path: Path) -> Iterator[tuple[str, Origin]]:
        if isinstance(node, TensorNode):
            owner = dispatcher.owner(node.original)
            if owner is not None and owner.name != main_name:
                yield node.name, Position(node.name, path).origin(owner.name)
        elif isinstance(node, OpenNode) and not node.position.in_object:
            yield from origins(node.inner, path)
        elif isinstance(node, ParentNode) and not is_model(node.original):
            is_container = isinstance(node, ContainerNode)
            kind = container_kind(node.original) if is_container else "dict"
            for key, child in node.children.items():
                adds_nothing = key == "" and not is_container
                yield from origins(child, path if adds_nothing else (*path, (kind, key)))

    return dict(origins(root, ()))
