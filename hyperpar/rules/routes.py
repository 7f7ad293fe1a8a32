"""The values that rules work on.

A `MappedLeaf` is a leaf as the rules so far would store it. It has a `Route` from each of the program's leaves that
contributes to it, and a route is a chain of transforms. For example, after `Fuse(["gate", "up"], "gate_up")` the leaf
`gate_up` has two routes, one from `gate` and one from `up`, and each has one transform that moves its part into place.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.rules.patterns import substitute
from hyperpar.rules.reshaping import Flatten
from hyperpar.rules.transforms import AppendZeros, Transform
from hyperpar.state.links import ParameterLink


class Route(NamedTuple):
    """How one of the program's leaves contributes to a stored one."""

    state_name: str
    """The name of the program's leaf."""
    shape: Shape = ()
    """The shape of the program's leaf."""
    transforms: tuple[Transform, ...] = ()
    """In order, from the program's tensor to the stored one."""
    any_dtype: bool = False
    """Whether a load casts from whatever is stored."""

    @property
    def is_padding(self) -> bool:
        """Whether the route leads to zeros that only the stored tensor has. A load skips such a route."""
        return any(isinstance(transform, AppendZeros) for transform in self.transforms)

    def project(self, box: Box) -> list[Box]:
        """Finds the stored boxes behind a box of the program's tensor. None of them is empty."""
        if box.volume == 0:
            return []
        boxes = [box]
        for transform in self.transforms:
            moved_boxes: list[Box] = []
            for earlier_box in boxes:
                moved_boxes.extend(transform.forward(earlier_box))
            boxes = moved_boxes
        return boxes

    def trace(self, box: Box) -> list[Box]:
        """Follows a stored box back to the program's tensor.

        Args:
            box: A box that lies within one result of `project`.

        Returns:
            The box of the program's tensor, and then the box after each transform. The last is `box` itself.
        """
        boxes = [box]
        for transform in reversed(self.transforms):
            boxes.append(transform.backward(boxes[-1]))
        boxes.reverse()
        return boxes

    def arrange(self, array: Array, trace: Sequence[Box]) -> Array:
        """Shows the program's elements as they are stored. Only a reshape may have to copy them.

        Args:
            array: Holds the first box of `trace`.
            trace: What `trace` returned for a stored box.

        Returns:
            An array that holds the stored box.
        """
        for transform, box in zip(self.transforms, trace[1:], strict=True):
            array = transform.arrange(array, box)
        return array

    @contextmanager
    def arranged_for_writing(self, array: Array, trace: Sequence[Box]) -> Iterator[Array]:
        """As `arrange`, and whatever the block writes to the result has reached `array` by its end."""
        copies = []
        for transform, box in zip(self.transforms, trace[1:], strict=True):
            if isinstance(transform, Flatten) and not transform.can_view(array):
                copies.append((array, array.copy()))
                array = copies[-1][1]
            array = transform.arrange(array, box)
        yield array
        for original, copy in reversed(copies):
            original[...] = copy


class LeafKind(Enum):
    """What a leaf is, as far as rules care."""

    TENSOR = auto()
    VALUE = auto()
    PER_RANK = auto()
    SCALAR_SLOT = auto()
    """An optimizer's 0-d tensor for a parameter. Like a plain value, it goes wherever the parameter goes."""
    ODD_SLOT = auto()
    """An optimizer's tensor of some other shape than its parameter's, such as a factored moment."""


class MappedLeaf(NamedTuple):
    """A leaf as the rules so far would store it."""

    name: str
    kind: LeafKind
    routes: tuple[Route, ...]
    shape: Shape | None = None
    """None for a plain value. An optimizer's scalars and plain values have their parameter's shape, to follow it."""
    dtype: str = ""
    """Empty unless the leaf is a tensor."""
    link: ParameterLink | None = None
    """For optimizer state, the parameter that it belongs to."""

    def moved(self, shape: Shape, *transforms: Transform) -> "MappedLeaf":
        """Rearranges the leaf.

        Args:
            shape: The leaf's shape afterwards.
            *transforms: What to add to each of its routes.

        Returns:
            The new leaf. It lacks any route whose elements the transforms all drop.

        Raises:
            InvalidValueError: The leaf is optimizer state that cannot follow its parameter.
        """
        if self.kind is LeafKind.ODD_SLOT:
            raise InvalidValueError(
                f"it is optimizer state of shape {list(self.shape or ())}, which is not its parameter's, so it cannot "
                "be rearranged with it; leave the optimizer out, or keep the parameter as it is"
            )
        # No element reaches an empty tensor, but it is stored all the same.
        is_empty = 0 in shape
        routes = []
        for route in self.routes:
            longer_route = route._replace(transforms=route.transforms + transforms)
            if is_empty or longer_route.project(Box.whole(route.shape)):
                routes.append(longer_route)
        return self._replace(shape=shape, routes=tuple(routes))

    def find(self, pattern: re.Pattern[str]) -> "Match | None":
        """Searches for a pattern. Optimizer state answers to its parameter's name first, and then to its own."""
        if self.link is not None:
            found = pattern.search(self.link.model_prefix + self.link.parameter)
            if found is not None:
                return Match(self, found, by_parameter=True)
        found = pattern.search(self.name)
        if found is None:
            return None
        return Match(self, found, by_parameter=False)


class Match(NamedTuple):
    """A leaf that a pattern matches."""

    leaf: MappedLeaf
    found: re.Match[str]
    by_parameter: bool
    """Whether the pattern was found in the name of the leaf's parameter, and not in the leaf's own."""

    def renamed(self, replacement: str, /, **extra: object) -> MappedLeaf:
        """Renames the leaf.

        Args:
            replacement: The text to put in place of the matched parts.
            **extra: Values for the replacement's captures, besides those that the pattern matched.

        Returns:
            The leaf under its new name.
        """
        new_name = substitute(self.found, replacement, extra)
        link = self.leaf.link
        if link is None:
            return self.leaf._replace(name=new_name)
        if self.by_parameter:
            return _follow_parameter(self.leaf, link, new_name)
        return _rename_optimizer_state(self.leaf, link, new_name)


def joined(parts: Sequence[MappedLeaf]) -> MappedLeaf:
    """Makes one leaf of several that have been given the same name, and moved to their places in it.

    Raises:
        InvalidValueError: The parts differ in kind or in dtype.
    """
    kinds_and_dtypes = {(part.kind, part.dtype) for part in parts}
    if len(kinds_and_dtypes) > 1:
        descriptions = dict.fromkeys(part.dtype or "a plain value" for part in parts)
        found = ", ".join(descriptions)
        raise InvalidValueError(f"its parts are of different kinds or dtypes ({found}); cast them first")
    routes: list[Route] = []
    for part in parts:
        routes.extend(part.routes)
    return parts[0]._replace(routes=tuple(routes))


def _rename_optimizer_state(leaf: MappedLeaf, link: ParameterLink, new_name: str) -> MappedLeaf:
    """Gives optimizer state a new name. It stays linked to its parameter only if it still ends in that one's name."""
    prefix = new_name.removesuffix(link.parameter)
    if prefix == new_name:
        return leaf._replace(name=new_name, link=None)
    return leaf._replace(name=new_name, link=link._replace(prefix=prefix))


def _follow_parameter(leaf: MappedLeaf, link: ParameterLink, new_parameter_name: str) -> MappedLeaf:
    """Renames optimizer state because its parameter's full name has changed.

    Optimizer state has its parameter's name within the model, so only a change to that concerns it. When `model.a`
    becomes `model.b`, `optimizer.slot.a` becomes `optimizer.slot.b`. When `model.a` becomes `network.a`, it stays.
    """
    if new_parameter_name.startswith(link.model_prefix):
        model_prefix = link.model_prefix
    elif f".{new_parameter_name}".endswith(f".{link.parameter}"):
        # The model has moved, and the parameter has kept its name within it.
        model_prefix = new_parameter_name.removesuffix(link.parameter)
    else:
        # Both have changed, and nothing tells where the model's name ends.
        model_prefix = ""
    parameter = new_parameter_name.removeprefix(model_prefix)
    # A slot that is a container has more parts after the parameter's name.
    suffix = leaf.name[len(link.prefix + link.parameter) :]
    new_link = link._replace(model_prefix=model_prefix, parameter=parameter)
    return leaf._replace(name=link.prefix + parameter + suffix, link=new_link)
