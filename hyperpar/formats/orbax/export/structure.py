"""Works out where each of a checkpoint's names lies in the pytree that its program would have given Orbax."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from hyperpar.formats.orbax.export.leaves import BOX_KEY, KEY_DATA, KEY_IMPL
from hyperpar.formats.pytree_outlines import Outline, PathKey, TreePath
from hyperpar.formats.registry import NATIVE_NAME
from hyperpar.metadata import Container, Metadata, enclosing_names
from hyperpar.platform import codec
from hyperpar.state.paths import key_text, stored_path

_KEY_PARTS = [KEY_DATA[1:], KEY_IMPL[1:]]
_NNX = "flax.nnx."
_NNX_STATE = "flax.nnx.statelib.State"
_MAPPINGS = ("collections.", "flax.core.frozen_dict.")
_TRAINABLE = "hyperpar."
_OTHER_FRAMEWORKS = ("torch", "mindspore")
_JAX_LIBRARIES = ("flax.", "optax.")
_EMPTY_VALUES: dict[str, Any] = {"Dict": {}, "List": [], "Tuple": ()}


def is_foreign(metadata: Metadata) -> bool:
    """Whether the checkpoint is known not to be a JAX program's."""
    if metadata.format not in (NATIVE_NAME, "orbax", "flax"):
        return True
    if metadata.tensor_platform not in _OTHER_FRAMEWORKS:
        return False
    # One tensor of a PyTorch data loader is enough to make that the platform of a JAX program's checkpoint.
    classes = (container.type_name or "" for own in metadata.containers.values() for container in own)
    return not metadata.outlines and not any(name.startswith(_JAX_LIBRARIES) for name in classes)


class Structure:
    """Follows a checkpoint's outlines, then its containers, then its origins, and guesses where none of them tells.

    Attributes:
        guessed_lists: The containers that have been taken for lists, only because their keys are 0 to N.
    """

    def __init__(self, metadata: Metadata, outlines: Mapping[str, Outline]) -> None:
        self._metadata = metadata
        self._outlines = outlines
        self._is_foreign = is_foreign(metadata)
        self._keys: dict[str, frozenset[str]] = {}
        self._is_list: dict[str, bool] = {}
        self.guessed_lists: list[str] = []

    def path(self, name: str) -> TreePath:
        """The path of a leaf or a container. It ends within the box, if there is one at that name."""
        path = self._boxes("")
        origin = self._origin_keys(name)
        prefix = ""
        is_last = not name
        while not is_last:
            container = prefix.removesuffix(".")
            rest = name.removeprefix(prefix)
            key = origin.get(prefix) or PathKey(self._first_key(prefix, rest))
            is_last = key.text == rest
            if not is_last and self._is_leaf(prefix + key.text):  # as `a` is, beside `a.b`
                key = PathKey(rest)
                is_last = True
            path += (PathKey(key.text, self._holds_list(container, key)), *self._boxes(prefix + key.text))
            prefix += f"{key.text}."
        return path

    def empty_nodes(self) -> Iterator[tuple[TreePath, Any]]:
        """The nodes that no name stands for, such as Optax's `EmptyState`."""
        for name, outline in self._outlines.items():
            for path, type_name in outline.empty_nodes:
                yield self.path(name) + path, _EMPTY_VALUES.get(type_name)
        for name, containers in self._metadata.containers.items():
            is_hollow = bool(containers) and not containers[-1].keys and name not in self._filled
            if is_hollow and not self.is_dropped_by_nnx(name):
                yield self.path(name), None

    def is_dropped_by_nnx(self, name: str) -> bool:
        """For an empty node. `nnx.state` keeps one only as the contents of a variable."""
        return self.module_around(name) is not None and not self._boxes(name)

    def is_variable(self, name: str) -> bool:
        return bool(self._boxes(name))

    def module_around(self, name: str) -> str | None:
        """The outermost NNX module that the name is in."""
        around = [outer for outer in enclosing_names(name) if outer in self._modules] if self._modules else []
        return around[-1] if around else None

    def is_random_key(self, name: str) -> bool:
        data = self._metadata.tensors.get(name + KEY_DATA)
        has_generator = isinstance(self._metadata.values.get(name + KEY_IMPL), str)
        containers = self._metadata.containers.get(name)
        is_plain_dict = containers and containers[-1].type_name is None
        has_parts = data is not None and data.dtype == "uint32" and bool(data.shape) and has_generator
        return has_parts and not is_plain_dict and self._children.get(name) == set(_KEY_PARTS)

    def _is_leaf(self, name: str) -> bool:
        return name in self._metadata

    def _origin_keys(self, name: str) -> dict[str, PathKey]:
        """The key at each prefix of the name, as far as its origin tells."""
        origin = self._metadata.origins.get(name)
        if origin is None or origin.platform in _OTHER_FRAMEWORKS:
            return {}
        keys = {}
        prefix = ""
        for kind, key in stored_path(self._metadata, name):
            containers = self._metadata.containers.get(prefix.removesuffix("."))
            is_flat = self._is_flat_model(containers) if containers else self._is_foreign
            if not (is_flat and "." in key_text(key)):
                keys[prefix] = PathKey(key_text(key), is_index=kind != "dict")
            prefix += f"{key_text(key)}."
        return keys if prefix == f"{name}." else {}

    def _first_key(self, prefix: str, rest: str) -> str:
        """A key may have dots of its own."""
        container = prefix.removesuffix(".")
        if container not in self._keys:
            self._keys[container] = frozenset(key for key in self._recorded_keys(container) if "." in key)
        dotted = self._keys[container]
        found = (key for key in enclosing_names(rest) if key in dotted) if dotted else iter(())
        return next(found, rest.partition(".")[0])

    def _recorded_keys(self, name: str) -> Sequence[str]:
        if name in self._outlines and self._outlines[name].keys:
            return self._outlines[name].keys
        containers = self._metadata.containers.get(name)
        if not containers or self._is_flat_model(containers):
            return ()
        return [key if isinstance(key, str) else key_text(codec.decode(key)) for key in containers[-1].keys]

    def _is_flat_model(self, containers: Sequence[Container]) -> bool:
        """A `state_dict` has dotted keys, where a JAX program nests its parameters."""
        is_trainable = (containers[0].type_name or "").startswith(_TRAINABLE)
        is_state_dict = len(containers) > 1 and not (containers[0].type_name or "").startswith("flax.")
        return is_trainable or is_state_dict or self._is_foreign

    def _holds_list(self, name: str, key: PathKey) -> bool:
        if name not in self._is_list:
            self._is_list[name] = self.module_around(name) is None and (key.is_index or self._is_known_list(name))
        return self._is_list[name]

    def _is_known_list(self, name: str) -> bool:
        if name in self._outlines and self._outlines[name].keys:
            return self._outlines[name].is_list
        containers = self._metadata.containers.get(name)
        if containers:
            return containers[-1].kind != "dict"
        keys = self._children.get(name, set())
        is_numbered = bool(keys) and keys == set(map(str, range(len(keys))))
        if is_numbered:
            self.guessed_lists.append(name)
        return is_numbered

    def _boxes(self, name: str) -> TreePath:
        containers = self._metadata.containers.get(name, ())
        return tuple(BOX_KEY for container in containers if self._is_box(name, container, containers[-1]))

    def _is_box(self, name: str, container: Container, innermost: Container) -> bool:
        """A box has no key of its own, but nor has an object with a `state_dict`, or a `jax.Ref`."""
        class_name = container.type_name
        if class_name is None or class_name.startswith(("jax.", "jaxlib.", *_MAPPINGS)):
            return False
        if container.keys == _KEY_PARTS:
            return self.is_random_key(name)
        holds_number = isinstance(self._metadata.values.get(name), int | float)
        holds_array = name in self._metadata.tensors or innermost.keys == _KEY_PARTS or holds_number
        return container.keys == [""] and not self._is_foreign and (holds_array or class_name.startswith("flax."))

    @cached_property
    def _modules(self) -> set[str]:
        """A module has a class of the program's, so it is known by holding variables that are in no `nnx.State`."""
        classes = {name: own[0].type_name or "" for name, own in self._metadata.containers.items() if own}
        modules = set()
        for name, class_name in classes.items():
            if not class_name.startswith(_NNX) or not self._boxes(name):
                continue
            for outer in list(enclosing_names(name))[1:]:
                outer_class = classes.get(outer, "")
                if outer_class == _NNX_STATE:
                    break
                if outer_class and not outer_class.startswith((*_MAPPINGS, "optax.")):
                    modules.add(outer)
        return modules

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {}
        for name in (*self._metadata.names, *(name for name, own in self._metadata.containers.items() if own)):
            for place in filter(None, enclosing_names(name)):
                parent, _, key = place.rpartition(".")
                children.setdefault(parent, set()).add(key)
        return children

    @cached_property
    def _filled(self) -> set[str]:
        return {place for name in self._metadata.names for place in enclosing_names(name)}
