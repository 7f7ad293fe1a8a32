"""Views of `torch.optim` optimizers. Their state is read and written directly: `load_state_dict` would cast it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored, TensorView
from hyperpar_torch import composites, hyperparameters, internals, pieces, sharded_subclasses

ViewTensor = Callable[[Any], TensorView | None]


def view(optimizer: Optimizer, view_tensor: ViewTensor) -> OptimizerView | None:
    """Describes an optimizer's state by parameter.

    Args:
        optimizer: Any PyTorch optimizer.
        view_tensor: Makes the view of a parameter.

    Returns:
        The view, or None for an optimizer that only its own `state_dict` describes.

    Raises:
        InvalidValueError: If it is a `ZeroRedundancyOptimizer` whose state cannot be described.
    """
    is_sharded = internals.is_zero_redundancy(optimizer)
    local: Any = getattr(optimizer, "optim", None) if is_sharded else optimizer
    if not isinstance(local, Optimizer):
        raise InvalidValueError("a ZeroRedundancyOptimizer with overlap_with_ddp is not supported; turn that off")
    is_by_parameter = all(isinstance(key, torch.Tensor) for key in local.state)
    if is_by_parameter and not internals.has_custom_state_dict(local):
        return TorchOptimizer(optimizer, local, view_tensor)
    if is_sharded:
        raise InvalidValueError(
            f"{type(local).__name__} has a state_dict of its own; store hyperpar.PerRank(optimizer.optim) instead"
        )
    return None


class TorchOptimizer(OptimizerView):
    """An optimizer that keeps a dict of slots for each parameter.

    Args:
        optimizer: The optimizer that the program holds, which lists all the parameters.
        local: The optimizer that holds this rank's state. It is `optimizer` itself, except under ZeRO.
        view_tensor: Makes the view of a parameter.
    """

    lazy = True

    def __init__(self, optimizer: Optimizer, local: Optimizer, view_tensor: ViewTensor) -> None:
        self._optimizer = optimizer
        self._local = local
        self._is_sgd = isinstance(local, torch.optim.SGD)
        self.kind = f"torch.{type(local).__name__}"

        local_ids = {id(tensor) for group in local.param_groups for tensor in group["params"]}
        self._tensors: list[torch.Tensor] = []
        parameters = []
        for number, group in enumerate(optimizer.param_groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for tensor, name in zip(group["params"], names, strict=True):
                is_elsewhere = id(tensor) not in local_ids
                parameters.append(ParameterState(view_tensor(tensor), self._slots(tensor), name, number, is_elsewhere))
                self._tensors.append(tensor)
        self.parameters = parameters

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return hyperparameters.read(self._optimizer.param_groups[group])

    def progress(self, position: int) -> Progress:
        step = self._state_of(self._tensors[position]).get("step")
        if step is None:
            return Progress()
        is_tensor = isinstance(step, torch.Tensor)
        count = step.item() if is_tensor and step.dim() == 0 else step
        is_whole_number = type(count) in (int, float) and count % 1 == 0
        if not is_whole_number:
            raise InvalidValueError(
                f"expected a whole number as a step, found {step!r:.60}; store state_dict() instead"
            )
        # A load gives the step back in the same form: a tensor of this dtype, an int or a float.
        form = dtypes.canonical(step.dtype) if is_tensor else type(step).__name__
        return Progress(int(count), {"step": form})

    def needed_slots(self, position: int) -> Sequence[str]:
        group = self._group_of(position)
        if isinstance(self._local, torch.optim.Adam | torch.optim.AdamW):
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

    def restore(self, restored: Restored) -> Optimizer:
        for number, values in restored.hyperparameters.items():
            hyperparameters.write(self._optimizer.param_groups[number], values)
            hyperparameters.write(self._local.param_groups[number], values)
        is_from_another_kind = restored.counters is None
        for position, (slots, progress) in restored.parameters.items():
            tensor = self._tensors[position]
            state = {key: _on_device(value, tensor.device) for key, value in slots.items()}
            if self._is_sgd and "momentum" in state:
                state["momentum_buffer"] = state.pop("momentum")
            # Adam needs a step beside its moments, even if they come from an optimizer that keeps it elsewhere.
            needs_step = "step" in progress.details or (is_from_another_kind and "exp_avg" in state)
            if needs_step:
                state["step"] = self._restored_step(position, progress)
            if state:
                self._local.state[tensor] = state
            else:
                self._local.state.pop(tensor, None)
        return self._optimizer

    def _group_of(self, position: int) -> dict[str, Any]:
        return self._optimizer.param_groups[self.parameters[position].group]

    def _state_of(self, tensor: torch.Tensor) -> Mapping[str, Any]:
        """Does not index the state, since that would add an entry to it."""
        state: Mapping[str, Any] = self._local.state.get(tensor, {})
        return state

    def _slots(self, tensor: torch.Tensor) -> dict[str, Any]:
        slots = dict(self._state_of(tensor))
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


def _on_device(value: Any, device: torch.device) -> Any:
    """Moves a slot to its parameter's device. Tensors inside a list, as in L-BFGS's history, are loaded on the CPU."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    if type(value) is dict:
        return {key: _on_device(item, device) for key, item in value.items()}
    return value
