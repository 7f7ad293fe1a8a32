"""Views of PyTorch's optimizers. Their state is read and written directly: `load_state_dict` would cast it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored, SchedulerView, TensorView
from hyperpar_torch import composites, pieces, sharded_subclasses
from hyperpar_torch.fsdp1.optimizers import unflattened
from hyperpar_torch.optimizer_state import (
    hyperparameters,
    loaded_slots,
    nests,
    schedulers,
    slot_forms,
    uneven_slots,
    wrappers,
)
from hyperpar_torch.optimizer_state.contents import LOOSE_STATE, Contents
from hyperpar_torch.optimizer_state.rehearsal import rehearse

ViewTensor = Callable[[Any], TensorView | None]

# The details that a parameter's record may have, beside those of its step and of its slots' forms.
_REWRITTEN = "rewritten"
_RENAMED = "renamed"

# hyperpar uses these keys itself, so an optimizer's slot that has one is stored with a prefix.
_RESERVED_KEYS = ("step", "shared", "hyperparameters")
_OWN_PREFIX = "own_"


def view(value: Any, view_tensor: ViewTensor) -> OptimizerView | None:
    """Describes an optimizer's state by parameter.

    Args:
        value: Any object of a state.
        view_tensor: Makes the view of a parameter.

    Returns:
        The view. It is None if `value` is no optimizer, or is one that only its own `state_dict` describes.

    Raises:
        InvalidValueError: If it is a `ZeroRedundancyOptimizer` whose state cannot be described.
    """
    contents = wrappers.contents_of(value)
    if contents is None:
        return None
    found = by_parameter(contents, view_tensor)
    # The first release named the kind after the outermost class, even if that only wrapped the optimizer.
    found.other_kinds = frozenset({f"torch.{type(value).__name__}"})
    return found


def by_parameter(optimizer: Contents, view_tensor: ViewTensor) -> OptimizerView:
    """The view of one optimizer's contents, whether it stands alone, or within a wrapper."""
    return TorchOptimizer(unflattened(optimizer), view_tensor)


class TorchOptimizer(OptimizerView):
    """An optimizer that keeps a dict of slots for each parameter.

    Args:
        optimizer: What it holds.
        view_tensor: Makes the view of a parameter.
    """

    lazy = True

    def __init__(self, optimizer: Contents, view_tensor: ViewTensor) -> None:
        self._optimizer = optimizer
        self._is_sgd = isinstance(optimizer.source, torch.optim.SGD)
        self._slot_tensors: dict[int, slot_forms.SlotTensors] = {}
        self.kind = f"torch.{type(optimizer.source).__name__}"
        self.extras = optimizer.extras
        self.has_own_state_dict = optimizer.has_own_state_dict

        local_ids = {id(tensor) for group in optimizer.local_groups for tensor in group["params"]}
        self._tensors: list[torch.Tensor] = []
        parameters = []
        for number, group in enumerate(optimizer.param_groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for tensor, name in zip(group["params"], names, strict=True):
                is_elsewhere = id(tensor) not in local_ids
                uneven_slots.store_by_shard_if_mixed(optimizer.source, tensor, self._state_of(tensor))
                slots = self._as_slots(self._saved_state_of(tensor))
                parameters.append(ParameterState(view_tensor(tensor), slots, name, number, is_elsewhere))
                self._tensors.append(tensor)
        self.parameters = parameters

    @property
    def group_count(self) -> int:
        return len(self._optimizer.param_groups)

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return hyperparameters.read(self._optimizer.param_groups[group])

    def running_state(self, group: int, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return hyperparameters.running_state(self._optimizer.source, self._optimizer.param_groups[group], stored)

    def view_scheduler(self, value: Any) -> SchedulerView | None:
        return schedulers.view(value, self._optimizer.own_parameters)

    def takes_extra(self, key: str) -> bool:
        return self.has_own_state_dict or key == LOOSE_STATE

    def parameter_tensor(self, position: int) -> torch.Tensor:
        return self._tensors[position]

    def may_belong_to_model(self, position: int) -> bool:
        return isinstance(self._tensors[position], torch.nn.Parameter)

    def is_as_loaded(self, position: int) -> bool:
        tensor = self._tensors[position]
        # Each rank updates its own shard, even where the values happen to stay the same.
        if pieces.is_cut(self.parameters[position].parameter):
            return False
        return loaded_slots.are_unchanged(tensor, self.kind, self._state_of(tensor))

    def progress(self, position: int) -> Progress:
        tensor = self._tensors[position]
        details = slot_forms.describe(tensor, self.parameters[position].slots)
        details |= hyperparameters.implementation(self._group_of(position))
        if id(tensor) in self._optimizer.rewritten:
            details[_REWRITTEN] = True
        state = self._saved_state_of(tensor)
        renamed = _renamed_keys(state)
        if renamed:
            details[_RENAMED] = renamed
        step: Any = state.get("step")
        if step is None or "step" in renamed:
            return Progress(None, details)
        count = step.item() if isinstance(step, torch.Tensor) else step
        if count % 1:
            raise InvalidValueError(f"expected a whole number as a step, found {step!r:.60}; give it another key")
        # A load gives the step back in the same form: a tensor of this dtype, an int or a float.
        details["step"] = dtypes.canonical(step.dtype) if isinstance(step, torch.Tensor) else type(step).__name__
        return Progress(int(count), details)

    def needed_slots(self, position: int) -> Sequence[str]:
        group = self._group_of(position)
        if isinstance(self._optimizer.source, torch.optim.Adam | torch.optim.AdamW):
            moments = ["exp_avg", "exp_avg_sq"]
            return [*moments, "max_exp_avg_sq"] if group["amsgrad"] else moments
        if self._is_sgd:
            return ["momentum"] if group["momentum"] else []
        raise InvalidValueError(
            f"the checkpoint holds the state of another kind of optimizer than {self.kind}, and only Adam, AdamW and "
            "SGD can take that; use the same optimizer, or leave this one out with ignore="
        )

    def new_slot(self, position: int, shape: Shape | None, dtype: str | None) -> torch.Tensor:
        tensor = sharded_subclasses.as_optimizers_see(self._tensors[position]).detach()
        native_dtype = tensor.dtype if dtype is None else getattr(torch, dtype)
        if shape is None:
            # A quantized parameter may know only the call with which optimizers make their slots.
            make_like = torch.zeros_like if composites.is_composite(tensor) else torch.empty_like
            return make_like(tensor, dtype=native_dtype)
        # The optimizers themselves make a factored slot of a DTensor a DTensor too, and a scalar slot a plain tensor.
        if shape:
            return tensor.new_zeros(shape, dtype=native_dtype)
        return torch.empty((), dtype=native_dtype, device=tensor.device)

    def placed(self, slot: Any, parameter: TensorView) -> Any:
        return pieces.placed(slot, parameter)

    def new_parts(
        self, position: int, key: str, stored: Mapping[str, tuple[Shape, str]], details: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        tensor = self._tensors[position]

        def rehearsed_slots(parameter: torch.Tensor) -> Mapping[str, Any]:
            return self._as_slots(rehearse(self._optimizer.source, self._group_of(position), parameter))

        if position not in self._slot_tensors:
            own_slots = self.parameters[position].slots
            self._slot_tensors[position] = slot_forms.SlotTensors(tensor, own_slots, rehearsed_slots)
        return self._slot_tensors[position].make(key, stored, details)

    def restore(self, restored: Restored) -> Any:
        optimizer = self._optimizer
        for number, values in restored.hyperparameters.items():
            hyperparameters.write(optimizer.param_groups[number], values)
            hyperparameters.write(optimizer.local_groups[number], values)
        is_from_another_kind = restored.counters is None
        for position, (slots, progress) in restored.parameters.items():
            self._restore_parameter(position, slots, progress, is_from_another_kind)
        return optimizer.finish(restored.shared)

    def _restore_parameter(
        self, position: int, slots: Mapping[str, Any], progress: Progress, is_from_another_kind: bool
    ) -> None:
        tensor = self._tensors[position]
        state = {key: _on_device(value, tensor.device) for key, value in slots.items()}
        for key in progress.details.get(_RENAMED, ()):
            if _OWN_PREFIX + key in state:
                state[key] = state.pop(_OWN_PREFIX + key)
        if self._is_sgd and "momentum" in state:
            state["momentum_buffer"] = state.pop("momentum")
        # Adam needs a step beside its moments, even if they come from an optimizer that keeps it elsewhere.
        needs_step = "step" in progress.details or (is_from_another_kind and "exp_avg" in state)
        if needs_step:
            state["step"] = self._restored_step(position, progress)
        if state:
            self._optimizer.state[tensor] = state
        else:
            self._optimizer.state.pop(tensor, None)
        if progress.details.get(_REWRITTEN):
            self._optimizer.rewritten.add(id(tensor))
        uneven_slots.note_loaded(state)
        loaded_slots.remember(tensor, self.kind, state)

    def _group_of(self, position: int) -> dict[str, Any]:
        return self._optimizer.param_groups[self.parameters[position].group]

    def _state_of(self, tensor: torch.Tensor) -> Mapping[str, Any]:
        """Does not index the state, since that would add an entry to it."""
        state: Mapping[str, Any] = self._optimizer.state.get(tensor, {})
        return state

    def _saved_state_of(self, tensor: torch.Tensor) -> Mapping[str, Any]:
        """An empty shard's slots stay plain where the others are quantized, so the other ranks speak for it."""
        is_left_to_others = slot_forms.holds_nothing_of(tensor) and self._has_composite_slots
        return {} if is_left_to_others else self._state_of(tensor)

    @cached_property
    def _has_composite_slots(self) -> bool:
        slots = nests.tensors_in(list(self._optimizer.state.values()))
        return any(map(composites.is_composite, slots.values()))

    def _as_slots(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A parameter's state without its step, and under hyperpar's names."""
        slots = dict(state)
        for key in _renamed_keys(state):
            slots[_OWN_PREFIX + key] = slots.pop(key)
        slots.pop("step", None)
        if self._is_sgd:
            momentum = slots.pop("momentum_buffer", None)
            if momentum is not None:
                slots["momentum"] = momentum
        return slots

    def _restored_step(self, position: int, progress: Progress) -> Any:
        """A parameter's step count, in the form and on the device that the optimizer expects."""
        tensor = self._tensors[position]
        current = self._state_of(tensor).get("step", 0)
        count = current if progress.step is None else progress.step
        form = progress.details.get("step", "float32")
        if form == "int":
            return int(count)
        if form == "float":
            return float(count)

        group = self._group_of(position)
        dtype = torch.float32 if group.get("fused") else getattr(torch, dtypes.canonical(form))
        if isinstance(current, torch.Tensor) and current.dtype == dtype:
            # The tensor is changed in place, because a captured step holds on to it.
            return current.fill_(int(count))
        is_counted_on_device = group.get("capturable") or group.get("fused")
        return torch.tensor(int(count), dtype=dtype, device=tensor.device if is_counted_on_device else "cpu")


def _renamed_keys(state: Mapping[str, Any]) -> tuple[str, ...]:
    """A step that is a count is no slot. Any other, such as one for each element, is."""
    return tuple(key for key in _RESERVED_KEYS if key in state and not (key == "step" and _could_count(state[key])))


def _could_count(step: Any) -> bool:
    """Does not read a tensor's value, which may be on a device, or not be there yet."""
    if isinstance(step, torch.Tensor):
        return step.dim() == 0
    return step is None or (type(step) in (int, float) and step % 1 == 0)


def _on_device(value: Any, device: torch.device) -> Any:
    """Moves a slot to its parameter's device. Tensors inside a list, as in L-BFGS's history, are loaded on the CPU."""

    def moved(_: str, item: Any) -> Any:
        return item.to(device) if isinstance(item, torch.Tensor) and item.device != device else item

    return nests.replaced(value, moved)
