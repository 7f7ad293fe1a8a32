"""Finds the optimizers within a wrapper's `state_dict`, and puts loaded ones back into it.

PyTorch *packs* an optimizer as a dict with `state` and `param_groups`, in which a parameter is a number. A wrapper's
`state_dict` has such packs somewhere in it. Unpacked, they know their parameters again, and can be stored by name.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hyperpar_torch.optimizer_state import hyperparameters, nests
from hyperpar_torch.optimizer_state.contents import LOOSE_STATE, Contents

# While the wrapper makes its `state_dict`, each packed group says whose it is under this key.
_TAG = "hyperpar_owner"


class Unpacked(Contents):
    """One pack, which has the slots under `state_key`. Its other entries are its extras."""

    def __init__(self, source: Optimizer, pack: Mapping[str, Any], state_key: str, extras: Mapping[str, Any]) -> None:
        self._state_key = state_key
        self._numbers = [group["params"] for group in pack["param_groups"]]
        groups = []
        parameters: dict[int, torch.Tensor] = {}
        for packed_group, group in zip(pack["param_groups"], source.param_groups, strict=True):
            settings = {key: value for key, value in packed_group.items() if key != _TAG}
            groups.append(settings | {"params": group["params"]})
            parameters.update(zip(packed_group["params"], group["params"], strict=True))
        state = {parameters[key]: slots for key, slots in pack[state_key].items() if key in parameters}
        loose = {key: value for key, value in pack[state_key].items() if key not in parameters}
        extras = {**extras, LOOSE_STATE: loose} if loose else extras

        super().__init__(source, state, groups, self._take_extras, extras=extras, has_own_state_dict=True)
        self.rewritten = {id(tensor) for tensor, slots in state.items() if _differ(slots, source.state.get(tensor))}

    def packed(self) -> dict[str, Any]:
        """The pack, with what was loaded."""
        extras = {key: _packed(value) for key, value in self.extras.items()}
        state = dict(extras.pop(LOOSE_STATE, None) or {})
        groups = []
        for group, numbers in zip(self.param_groups, self._numbers, strict=True):
            groups.append(group | {"params": numbers})
            own = zip(numbers, group["params"], strict=True)
            state |= {number: dict(self.state[tensor]) for number, tensor in own if tensor in self.state}
        return {self._state_key: state, "param_groups": groups, **extras}

    def undo_casts(self) -> None:
        """`load_state_dict` casts slots to their parameter's dtype, which a float32 moment of bf16 weights ruins."""
        for tensor, slots in self.state.items():
            if id(tensor) not in self.rewritten:
                self.source.state[tensor] = slots

    def _take_extras(self, extras: Mapping[str, Any]) -> "Unpacked":
        self.extras = dict(extras)
        return self


def unpack(wrapper: Any, optimizers: Sequence[Optimizer], holders: Sequence[Any]) -> Any:
    """The wrapper's `state_dict`, with an `Unpacked` in place of each pack of these optimizers.

    Args:
        wrapper: The outermost object.
        optimizers: The optimizers within it, one for each state.
        holders: All the optimizers and wrappers. One that shares an optimizer's state may be the one to pack it.

    Returns:
        The `state_dict`, or None if the wrapper has taken a pack apart in a way of its own.
    """
    packed_states: dict[int, Any] = {}

    def tag(number: int, _: Optimizer, pack: dict[str, Any]) -> None:
        packed_states[number] = pack.get("state")
        for group in pack["param_groups"]:
            group[_TAG] = number

    with ExitStack() as hooks:
        numbers = {id(optimizer.state): number for number, optimizer in enumerate(optimizers)}
        for holder in holders:
            number = numbers.get(id(vars(holder).get("state")))
            with suppress(AttributeError):  # a wrapper that never ran `Optimizer.__init__` has no hooks, and no pack
                if number is not None:
                    hooks.callback(holder.register_state_dict_post_hook(partial(tag, number)).remove)
        state_dict = wrapper.state_dict()

    found_numbers = []

    def unpacked(_: str, value: Any) -> Any:
        if any(_is_state_by_id(value, optimizer) for optimizer in optimizers):
            return {}
        state_key = _state_key(value, packed_states.values())
        number = _owner_number(value, state_key, optimizers)
        if number is None:
            return value
        found_numbers.append(number)
        others = {key: item for key, item in value.items() if key not in (state_key, "param_groups")}
        return Unpacked(optimizers[number], value, state_key, nests.replaced(others, unpacked))

    result = nests.replaced(state_dict, unpacked)
    return result if sorted(found_numbers) == sorted(packed_states) else None


def all_unpacked(value: Any) -> Iterator[Unpacked]:
    for _, found in nests.find(value, lambda item: isinstance(item, Unpacked)):
        yield found
        yield from all_unpacked(found.extras)


def load_packed(wrapper: Any, loaded: Any, holders: Sequence[Any]) -> None:
    """Gives a wrapper the loaded form of what `unpack` returned.

    Args:
        wrapper: The outermost object.
        loaded: Its `state_dict`, still unpacked.
        holders: The wrapper, and all the optimizers and wrappers within it.
    """
    with _keeping_containers(holders):
        wrapper.load_state_dict(_packed(loaded))
    for unpacked in all_unpacked(loaded):
        unpacked.undo_casts()


@contextmanager
def _keeping_containers(holders: Sequence[Any]) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new state, and a wrapper that shared the old ones would lose touch."""
    old_states = [(holder, vars(holder)["state"]) for holder in holders if "state" in vars(holder)]
    old_groups = [(holder, vars(holder)["param_groups"]) for holder in holders if "param_groups" in vars(holder)]
    yield
    for holder, state in old_states:
        if isinstance(state, dict) and holder.state is not state:
            state.clear()
            state.update(holder.state)
            holder.state = state
    for holder, groups in old_groups:
        for old, new in zip(groups, holder.param_groups, strict=False):
            if old is not new:
                hyperparameters.write(old, hyperparameters.read(new))
        holder.param_groups = groups


def _packed(value: Any) -> Any:
    return nests.replaced(value, lambda _, item: item.packed() if isinstance(item, Unpacked) else item)


def _is_state_by_id(value: Any, optimizer: Optimizer) -> bool:
    """Such keys differ between ranks, and mean nothing after a restart. The state is stored by name instead."""
    if not isinstance(value, dict) or not value or len(value) != len(optimizer.state):
        return False
    return all(value.get(id(parameter)) is slots for parameter, slots in optimizer.state.items())


def _state_key(value: Any, packed_states: Collection[Any]) -> str:
    """A wrapper may move a pack's slots to another key, as Lookahead does to `fast_state`."""
    if not isinstance(value, dict) or "state" in value or "param_groups" not in value:
        return "state"
    return next((key for key, item in value.items() if any(item is state for state in packed_states)), "state")


def _owner_number(value: Any, state_key: str, optimizers: Sequence[Optimizer]) -> int | None:
    """Whose pack a value is, if it is one, and still has that optimizer's groups."""
    if not isinstance(value, dict) or not all(type(key) is str for key in value):
        return None
    state = value.get(state_key)
    groups = value.get("param_groups")
    if not isinstance(state, dict) or not isinstance(groups, list) or not groups:
        return None
    if not all(isinstance(group, dict) and _TAG in group and "params" in group for group in groups):
        return None
    number: int = groups[0][_TAG]
    has_same_groups = _sizes(groups) == _sizes(optimizers[number].param_groups)
    numbers = {key for group in groups for key in group["params"]}
    has_dicts_of_slots = all(isinstance(slots, dict) for key, slots in state.items() if key in numbers)
    return number if has_same_groups and has_dicts_of_slots else None


def _sizes(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _differ(packed: Mapping[str, Any], own: Mapping[str, Any] | None) -> bool:
    """Whether a pack's slots are more than copies of the optimizer's own."""
    if own is None or packed.keys() != own.keys():
        return True
    return any(_form(packed[key]) != _form(own[key]) for key in own)


def _form(slot: Any) -> Any:
    return (type(slot), slot.shape, slot.dtype) if isinstance(slot, torch.Tensor) else type(slot)
