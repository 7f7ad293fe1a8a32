"""The kind of state that a `Trainable` is."""

from typing import Any

from hyperpar.platform import Branch
from hyperpar.platform.trainable import Trainable, trainable_part


def expand_trainable(value: Any) -> Branch | None:
    if not isinstance(value, Trainable):
        return None
    branch = trainable_part(value.model)

    def rebuild(children: dict[Any, Any]) -> Trainable:
        value.model = branch.rebuild(children)
        return value

    return Branch(branch.children, rebuild)
