"""The attributes in which an optimizer keeps state that its `state_dict` leaves out, so that a load can warn of them.

They are never restored. One may be a flag that says that buffers were made, and a fresh optimizer has not made them.
"""

from collections.abc import Iterable
from typing import Any

import torch

from hyperpar.platform import Kept
from hyperpar_torch import internals
from hyperpar_torch.optimizer_state import methods, nests

_WARNING = (
    "the optimizer changes this as it runs, but has it neither in its state nor in its state_dict, so it is as it "
    "was. If that does not matter, as with a cache, name it in ignore="
)
_SAVED_ANYWAY = frozenset({"state", "param_groups", "defaults"})


def unsaved_attributes(optimizer: Any, saved_tensor_ids: Iterable[int]) -> dict[str, Kept]:
    """The attributes that the optimizer's methods assign while it runs, and those that hold tensors of its own."""
    optimizer_type: type = type(optimizer)
    if internals.is_from_pytorch(optimizer_type):
        return {}
    used = methods.names_used_by(optimizer_type)
    known_ids = set(saved_tensor_ids)
    unsaved = {}
    for name, value in vars(optimizer).items():
        if name in _SAVED_ANYWAY or name in used.attributes_while_saving:
            continue
        # A private flag lasts for one step, as one that says whether the gradients overflowed does.
        is_passing_flag = isinstance(value, bool) and name.startswith("_")
        is_running = name in used.attributes_assigned_while_running and not is_passing_flag and not callable(value)
        if is_running or any(_is_own(tensor, known_ids) for tensor in nests.tensors_in(value).values()):
            unsaved[name] = Kept(value, _WARNING)
    return unsaved


def _is_own(tensor: torch.Tensor, known_ids: set[int]) -> bool:
    return id(tensor) not in known_ids and not isinstance(tensor, torch.nn.Parameter)
