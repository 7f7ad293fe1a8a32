"""A leaf on its way from the program to the store, as the rules so far have made it."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from hyperpar.checkpoint.state.links import ParameterLink
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape
from hyperpar.rules.patterns import substitute
from hyperpar.rules.transforms import AppendZeros, Transform


class Route(NamedTuple):
    """How one of the program's leaves contributes to a stored one."""

    state_name: str
    shape: Shape = ()
    transforms: tuple[Transform, ...] = ()
    any_dtype: bool = False
    """Whether a load casts from whatever is stored."""

    @property
    def is_padding(self) -> bool:
        return any(isinstance(transform, AppendZeros) for transform in self.transforms)

    def project(self, box: Box) -> list[Box]:
        """The stored boxes behind a box of the program's tensor."""
        boxes = [box] if box.volume else []
        for transform in self.transforms:
            boxes = [moved for box in boxes for moved in transform.forward(box)]
        return boxes

    def trace(self, box: Box) -> list[Box]:
        """A stored box at each stage: first in the program's tensor, last itself."""
        boxes = [box]
        for transform in reversed(self.transforms):
            boxes.append(transform.backward(boxes[-1]))
        return boxes[::-1]

    def arrange(self, array: Array, trace: Sequence[Box]) -> Array:
        """From an array that holds the first box of a trace, a view that holds the last."""
        for transform, box in zip(self.transforms, trace[1:], strict=True):
            array = transform.arrange(array, box)
        return array


class LeafKind(Enum):
    TENSOR = auto()
    VALUE = auto()
    PER_RANK = auto()
    SCALAR_SLOT = auto()
    """An optimizer's 0-d tensor for a parameter. Like a plain value, it goes wherever the parameter goes."""
    ODD_SLOT = auto()
    """An optimizer's tensor of some other shape than its parameter's, such as a factored moment."""


class MappedLeaf(NamedTuple):
    name: str
    kind: LeafKind
    routes: tuple[Route, ...]
    shape: Shape | None = None
    """For an optimizer's scalars and plain values, the parameter's."""
    dtype: str = ""
    link: ParameterLink | None = None

    def moved(self, shape: Shape, *transforms: Transform) -> "MappedLeaf":
        """Keeps the routes that still lead somewhere."""
        if self.kind is LeafKind.ODD_SLOT:
            raise InvalidValueError(
                f"it is optimizer state of shape {list(self.shape or ())}, which is not its parameter's, so it cannot "
                "be rearranged with it; leave the optimizer out, or keep the parameter as it is"
            )
        routes = [route._replace(transforms=route.transforms + transforms) for route in self.routes]
        live = [route for route in routes if 0 in shape or route.project(Box.whole(route.shape))]
        return self._replace(shape=shape, routes=tuple(live))

    def find(self, pattern: re.Pattern[str]) -> "Match | None":
        """Optimizer state answers to its parameter's name first, then to its own."""
        if (link := self.link) and (found := pattern.search(link.model_prefix + link.parameter)):
            return Match(self, found, by_parameter=True)
        found = pattern.search(self.name)
        return Match(self, found, by_parameter=False) if found else None


class Match(NamedTuple):
    leaf: MappedLeaf
    found: re.Match[str]
    by_parameter: bool

    def renamed(self, replacement: str, /, **extra: object) -> MappedLeaf:
        leaf, name = self.leaf, substitute(self.found, replacement, extra)
        link = leaf.link
        if link is None:
            return leaf._replace(name=name)
        if not self.by_parameter:
            prefix = name.removesuffix(link.parameter)
            return leaf._replace(name=name, link=link._replace(prefix=prefix) if prefix != name else None)
        if name.startswith(link.model_prefix):
            model_prefix = link.model_prefix
        else:  # the model's place changed, which does not concern an optimizer's names
            is_intact = f".{name}".endswith(f".{link.parameter}")
            model_prefix = name.removesuffix(link.parameter) if is_intact else ""
        parameter = name.removeprefix(model_prefix)
        below = leaf.name[len(link.prefix + link.parameter) :]
        return leaf._replace(
            name=link.prefix + parameter + below,
            link=link._replace(model_prefix=model_prefix, parameter=parameter),
        )


def joined(parts: Sequence[MappedLeaf]) -> MappedLeaf:
    """One leaf from several that have been given the same name, and moved to their places in it."""
    if len({(part.kind, part.dtype) for part in parts}) > 1:
        found = ", ".join(dict.fromkeys(part.dtype or "a plain value" for part in parts))
        raise InvalidValueError(f"its parts are of different kinds or dtypes ({found}); cast them first")
    return parts[0]._replace(routes=tuple(route for part in parts for route in part.routes))
