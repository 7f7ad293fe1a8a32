"""A leaf on its way from the program to the store, as the rules so far have made it."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from hyperpar.checkpoint.rules.patterns import substitute
from hyperpar.checkpoint.rules.steps import AppendZeros, Step
from hyperpar.checkpoint.state.companions import Companion
from hyperpar.dtypes import Array
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box, Shape


class Route(NamedTuple):
    """How one of the program's leaves contributes to a stored one."""

    origin: str
    shape: Shape = ()
    steps: tuple[Step, ...] = ()
    any_dtype: bool = False
    """Whether a load casts from whatever is stored."""

    @property
    def is_padding(self) -> bool:
        return any(isinstance(step, AppendZeros) for step in self.steps)

    def project(self, box: Box) -> list[Box]:
        """The stored boxes behind a box of the program's tensor."""
        boxes = [box] if box.volume else []
        for step in self.steps:
            boxes = [moved for box in boxes for moved in step.forward(box)]
        return boxes

    def trace(self, box: Box) -> list[Box]:
        """A stored box at each stage: first in the program's tensor, last itself."""
        boxes = [box]
        for step in reversed(self.steps):
            boxes.append(step.backward(boxes[-1]))
        return boxes[::-1]

    def arrange(self, array: Array, trace: Sequence[Box]) -> Array:
        """From an array that holds the first box of a trace, a view that holds the last."""
        for step, box in zip(self.steps, trace[1:], strict=True):
            array = step.arrange(array, box)
        return array


class Kind(Enum):
    TENSOR = auto()
    VALUE = auto()
    PER_RANK = auto()
    SCALAR_SLOT = auto()
    """An optimizer's 0-d tensor for a parameter. Like a plain value, it goes wherever the parameter goes."""
    ODD_SLOT = auto()
    """An optimizer's tensor of some other shape than its parameter's, such as a factored moment."""


class Leaf(NamedTuple):
    name: str
    kind: Kind
    routes: tuple[Route, ...]
    shape: Shape | None = None
    """For an optimizer's scalars and plain values, the parameter's."""
    dtype: str = ""
    companion: Companion | None = None

    def moved(self, shape: Shape, *steps: Step) -> "Leaf":
        """Keeps the routes that still lead somewhere."""
        if self.kind is Kind.ODD_SLOT:
            raise InvalidValueError(
                f"it is optimizer state of shape {list(self.shape or ())}, which is not its parameter's, so it cannot "
                "be rearranged with it; leave the optimizer out, or keep the parameter as it is"
            )
        routes = [route._replace(steps=route.steps + steps) for route in self.routes]
        live = [route for route in routes if 0 in shape or route.project(Box.whole(route.shape))]
        return self._replace(shape=shape, routes=tuple(live))

    def find(self, pattern: re.Pattern[str]) -> "Match | None":
        """Optimizer state answers to its parameter's name first, then to its own."""
        if (companion := self.companion) and (found := pattern.search(companion.model_prefix + companion.parameter)):
            return Match(self, found, by_parameter=True)
        found = pattern.search(self.name)
        return Match(self, found, by_parameter=False) if found else None


class Match(NamedTuple):
    leaf: Leaf
    found: re.Match[str]
    by_parameter: bool

    def renamed(self, replacement: str, /, **extra: object) -> Leaf:
        leaf, name = self.leaf, substitute(self.found, replacement, extra)
        companion = leaf.companion
        if companion is None:
            return leaf._replace(name=name)
        if not self.by_parameter:
            prefix = name.removesuffix(companion.parameter)
            return leaf._replace(name=name, companion=companion._replace(prefix=prefix) if prefix != name else None)
        if name.startswith(companion.model_prefix):
            model_prefix = companion.model_prefix
        else:  # the model's place changed, which does not concern an optimizer's names
            is_intact = f".{name}".endswith(f".{companion.parameter}")
            model_prefix = name.removesuffix(companion.parameter) if is_intact else ""
        parameter = name.removeprefix(model_prefix)
        below = leaf.name[len(companion.prefix + companion.parameter) :]
        return leaf._replace(
            name=companion.prefix + parameter + below,
            companion=companion._replace(model_prefix=model_prefix, parameter=parameter),
        )


def joined(parts: Sequence[Leaf]) -> Leaf:
    """One leaf from several that have been given the same name, and moved to their places in it."""
    if len({(part.kind, part.dtype) for part in parts}) > 1:
        found = ", ".join(dict.fromkeys(part.dtype or "a plain value" for part in parts))
        raise InvalidValueError(f"its parts are of different kinds or dtypes ({found}); cast them first")
    return parts[0]._replace(routes=tuple(route for part in parts for route in part.routes))
