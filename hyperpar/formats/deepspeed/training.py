"""What the optimizer's files hold, by parameter. Each of DeepSpeed's layouts is read into this."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyperpar.formats.deepspeed.arrays import Tensor

Group = dict[str, Any]
"""One of PyTorch's `param_groups`, with the parameters' names in `params`."""


@dataclass
class Training:
    kind: str
    """The layout, for people."""
    rank_count: int = 1
    """The number of ranks that have files of their own."""
    masters: dict[str, Tensor] = field(default_factory=dict)
    """The weights that the optimizer updates, if they are not the model's own."""
    slots: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each parameter, a `Tensor` or a plain value by PyTorch's key."""
    groups: list[Group] = field(default_factory=list)
    """It is empty if the optimizer's state cannot be shown by name."""
    wrapper: Mapping[str, Any] = field(default_factory=dict)
    """The state of DeepSpeed's wrapper around the optimizer, which has the loss scale."""
    by_position: Mapping[str, Any] | None = None
    """The optimizer's own `state_dict`, if that can be shown only as it is."""
    is_in_model_file: bool = False
    is_guess: bool = False
    """Whether the parameters' names were worked out from their shapes and their order."""
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def leave_out_optimizer(self, reason: str) -> None:
        """Some of an optimizer's slots are of no use without the others."""
        self.slots = {}
        self.groups = []
        self.unread.append(f"the optimizer's state ({reason})")


def named_group(group: Mapping[str, Any], names: Iterable[str]) -> Group:
    return {**group, "params": list(names)}
