"""How a backend shows the core a scheduler: as lists with an item for each of its optimizer's parameter groups."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any


def is_group_list(value: Any, group_count: int) -> bool:
    """Says whether a part of a scheduler's `state_dict` could have an item for each parameter group.

    Args:
        value: Any part of it.
        group_count: The number of the optimizer's groups.

    Returns:
        `True` for a list of that length, unless it holds lists itself, as a list of inner schedulers does.
    """
    return type(value) is list and len(value) == group_count and not any(map(_holds_list, value))


def _holds_list(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_list, value.values()))
    return isinstance(value, list)


class SchedulerView(ABC):
    """An object whose `state_dict` has lists with an item for each of an optimizer's parameter groups.

    A *path* names such a list by the keys that lead to it, joined with dots.
    """

    @abstractmethod
    def group_lists(self, state: Any) -> Mapping[str, Sequence[Any]]:
        """Finds the lists that are as long as the optimizer has groups.

        Args:
            state: The scheduler's `state_dict`.

        Returns:
            Each list by its path, with plain values and NumPy arrays as its items.
        """

    @abstractmethod
    def goes_by_group(self, path: str) -> bool:
        """Says whether a list is known to go by group, and does not just happen to have that length.

        Args:
            path: One of the paths that `group_lists` gives.

        Returns:
            `False` if there is no telling.
        """

    @abstractmethod
    def with_lists(self, state: Any, lists: Mapping[str, Sequence[Any]]) -> Any:
        """Replaces some lists.

        Args:
            state: A loaded `state_dict`, which is left as it is.
            lists: The new lists, in the form that `group_lists` gives.

        Returns:
            The `state_dict` to give to the scheduler.
        """
