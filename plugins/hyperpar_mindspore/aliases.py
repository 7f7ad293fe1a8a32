"""Finds tensors that share all their memory with another, as after `set_data`. A load must separate them.

MindSpore does not say who else uses a tensor's memory, so this looks through all the live objects. That is slow, so it
is done once for a whole load: at the first question after the state has been walked.
"""

import gc
from collections import defaultdict
from typing import Any

import mindspore as ms

from hyperpar.layout import Shape
from hyperpar_mindspore import internals

Memory = tuple[int, Shape]
"""The address and the shape of a tensor's data."""


class Aliases:
    """The ids of the live tensors, by the memory that they use."""

    def __init__(self) -> None:
        self._users: dict[Memory, set[int]] | None = None

    def forget(self) -> None:
        """Call this whenever a state is walked, since the program may have changed its tensors after the last walk."""
        self._users = None

    def leave(self, tensor: Any) -> bool:
        """Whether `tensor` shares its memory. If so, the caller must give it other memory, and the rest keep theirs."""
        if self._users is None:
            self._users = _users_by_memory(_live_tensors(tensor))
        users = self._users.get((tensor.data_ptr(), tensor.shape))
        if not users or users == {id(tensor)}:
            return False
        users.discard(id(tensor))
        return True


ALIASES = Aliases()


def _users_by_memory(tensors: list[Any]) -> dict[Memory, set[int]]:
    internals.wait_for_queued_operations()
    users = defaultdict(set)
    for tensor in tensors:
        try:
            address = tensor.data_ptr()
            if address:
                users[address, tensor.shape].add(id(tensor))
        except (RuntimeError, TypeError, ValueError):
            # The result of a failed operation has no memory.
            continue
    return users


def _live_tensors(sample: Any) -> list[Any]:
    """All the tensors of this process, of which `sample` is one."""
    tensor_types = set()
    unvisited = [ms.Tensor]
    while unvisited:
        tensor_type = unvisited.pop()
        tensor_types.add(tensor_type)
        unvisited.extend(tensor_type.__subclasses__())
    # Asking who refers to the types takes half the time, but works only if tensors tell the collector of their type.
    reveals_its_type = any(referent is type(sample) for referent in gc.get_referents(sample))
    candidates = gc.get_referrers(*tensor_types) if reveals_its_type else gc.get_objects()
    return [item for item in candidates if type(item) in tensor_types]
