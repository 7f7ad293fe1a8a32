"""What an optimizer holds, apart from the object that holds it. Wrapped and plain optimizers both come down to this."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

Group = dict[str, Any]

LOOSE_STATE = "state"
"""The extra that holds the entries of an optimizer's `state` that belong to no parameter."""


class Contents:
    """An optimizer's state by parameter, and its groups. A load changes both in place, and then calls `finish`.

    Args:
        source: The optimizer whose algorithm the state is for.
        state: The slots by parameter.
        param_groups: The groups, with all the parameters.
        finish: Takes the loaded extras, and returns what stands for the optimizer in the loaded state.
        local_groups: The groups with only those parameters whose state this rank holds, if that is not all.
        extras: Whatever else there is to save, which may include other `Contents`.
        has_own_state_dict: Whether earlier releases may have stored the optimizer through its `state_dict`.
    """

    def __init__(
        self,
        source: Any,
        state: MutableMapping[Any, Any],
        param_groups: list[Group],
        finish: Callable[[Mapping[str, Any]], Any],
        *,
        local_groups: list[Group] | None = None,
        extras: Mapping[str, Any] | None = None,
        has_own_state_dict: bool = False,
    ) -> None:
        self.source = source
        self.state = state
        self.param_groups = param_groups
        self.own_parameters = [group["params"] for group in param_groups]
        """Each group's parameters as the program's optimizer lists them, even if `param_groups` shows others."""
        self.finish = finish
        self.local_groups = param_groups if local_groups is None else local_groups
        self.extras = dict(extras or {})
        self.has_own_state_dict = has_own_state_dict
        self.rewritten: set[int] = set()
        """The ids of the parameters whose slots the optimizer's own `state_dict` gives in another form than it uses."""
