"""The part of a model that trains, for LoRA and other partial training."""

from dataclasses import dataclass
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.views import Branch


@dataclass(eq=False)
class Trainable:
    """Stands in a state for only those parameters of a model that train. They keep the names that the model gives them.

    The rest of the model is neither saved nor loaded, so build it again as you first did, before you load.

    Args:
        model: A model of a framework that marks which parameters train. A load updates it.

    Raises:
        InvalidValueError: At a save or a load, if no backend can tell which of the model's parameters train.
    """

    model: Any


def trainable_part(model: Any) -> Branch:
    """A model's contents, with a `Kept` around everything but the parameters that train."""
    for platform in Dispatcher().platforms:
        branch = platform.expand_trainable(model)
        if branch is not None:
            return branch
    raise InvalidValueError(
        f"Trainable expects a model that marks which of its parameters train, found a {type(model).__name__}; put "
        "only the trained part in the state, or leave the rest out with ignore="
    )
