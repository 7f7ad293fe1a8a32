"""Views of learning-rate schedulers, whose lists have an item for each of the optimizer's groups."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.platform import SchedulerView, codec
from hyperpar.platform.schedulers import is_group_list
from hyperpar_torch.optimizer_state import hyperparameters, nests

# How PyTorch's schedulers, and those that follow their example, end the names of their lists by group.
_GROUP_LIST_ENDINGS = ("lrs", "_last_lr", "momentums", "lr_lambdas", "base_values")


def view(value: Any, parameters: Sequence[Sequence[Any]]) -> SchedulerView | None:
    """A view of `value` if it holds an optimizer with these parameters in each group."""
    if not callable(getattr(value, "step", None)):
        return None
    for attribute in getattr(value, "__dict__", {}).values():
        is_list_of_one = isinstance(attribute, list | tuple) and len(attribute) == 1
        if _has_groups(attribute[0] if is_list_of_one else attribute, parameters):
            return TorchScheduler(len(parameters))
    return None


class TorchScheduler(SchedulerView):
    def __init__(self, group_count: int) -> None:
        self._group_count = group_count

    def group_lists(self, state: Any) -> Mapping[str, Sequence[Any]]:
        found = nests.find(state, partial(is_group_list, group_count=self._group_count))
        lists = {path: hyperparameters.to_plain(items) for path, items in found if _is_small(items)}
        return {path: items for path, items in lists.items() if _is_plain(items)}

    def goes_by_group(self, path: str) -> bool:
        return path.endswith(_GROUP_LIST_ENDINGS)

    def with_lists(self, state: Any, lists: Mapping[str, Sequence[Any]]) -> Any:
        def regrouped(path: str, stored: Any) -> Any:
            return hyperparameters.to_native(list(lists[path]), None) if path in lists else stored

        return nests.replaced(state, regrouped)


def _has_groups(optimizer: Any, parameters: Sequence[Sequence[Any]]) -> bool:
    groups = getattr(optimizer, "param_groups", None)
    if not isinstance(groups, list) or len(groups) != len(parameters):
        return False
    own_ids = [list(map(id, group["params"])) for group in groups]
    return own_ids == [list(map(id, tensors)) for tensors in parameters]


def _is_plain(items: Any) -> bool:
    try:
        codec.encode(items)
    except InvalidValueError:
        return False
    return True


def _is_small(items: Sequence[Any]) -> bool:
    """Every parameter's record repeats its group's item, so a whole tensor of weights must not get there."""
    return all(tensor.numel() == 1 for tensor in nests.tensors_in(items).values())
