"""Views of `torch.optim` optimizers. Their state is read and written directly: `load_state_dict` would cast it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import OptimizerView, ParameterState, Progress, Restored, TensorView
from hyperpar_torch import hyperparameters, internals

ViewTensor = Callable[[Any], TensorView | None]


def view(optimizer: Optimizer, view_tensor: ViewTensor) -> OptimizerView | None:
    """None for an optimizer that only its own `state_dict` describes."""
    local: Any = getattr(optimizer, "optim", None) if internals.is_zero_redundancy(optimizer) else optimizer
    if not isinstance(local, Optimizer):
        raise InvalidValueError("a ZeroRedundancyOptimizer with overlap_with_ddp is not supported; turn that off")
    if internals.has_custom_state_dict(local) or not all(isinstance(key, torch.Tensor) for key in local.state):
        if local is not optimizer:
            raise InvalidValueError(
                f"{type(local).__name__} has a state_dict of its own; store hyperpar.PerRank(optimizer.optim) instead"
            )
        return None
    return TorchOptimizer(optimizer, local, view_tensor)


class TorchOptimizer(OptimizerView):
    """`local` holds this rank's state. It is the optimizer itself, except under ZeRO."""

    lazy = True

    def __init__(self, optimizer: Optimizer, local: Optimizer, view_tensor: ViewTensor) -> None:
        self._optimizer, self._local = optimizer, local
        self.kind = f"torch.{type(local).__name__}"
        self._is_sgd = isinstance(local, torch.optim.SGD)
        held = {id(tensor) for group in local.param_groups for tensor in group["params"]}
        self._tensors: list[torch.Tensor] = []
        parameters = []
        for number, group in enumerate(optimizer.param_groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for tensor, name in zip(group["params"], names, strict=True):
                self._tensors.append(tensor)
                slots = self._slots(local.state.get(tensor, {}))
                parameters.append(ParameterState(view_tensor(tensor), slots, name, number, id(tensor) not in held))
        self.parameters = parameters

    def _slots(self, state: Mapping[str, Any]) -> dict[str, Any]:
        slots = {key: value for key, value in state.items() if key != "step"}
        if self._is_sgd and (buffer := slots.pop("momentum_buffer", None)) is not None:
            slots["momentum"] = buffer
        return slots

    def hyperparameters(self, group: int) -> Mapping[str, Any]:
        return hyperparameters.read(self._optimizer.param_groups[group])

    def progress(self, position: int) -> Progress:
        step = self._local.state.get(self._tensors[position], {}).get("step")
        if step is None:
            return Progress()
        is_tensor = isinstance(step, torch.Tensor)
        count = step.item() if is_tensor and not step.dim() else step
        if type(count) not in (int, float) or count % 1:
            raise InvalidValueError(
                f"expected a whole number as a step, found {step!r:.60}; store state_dict() instead"
            )
        return Progress(int(count), {"step": dtypes.canonical(str(step.dtype)) if is_tensor else type(step).__name__})

    def needed_slots(self, position: int) -> Sequence[str]:
        group = self._optimizer.param_groups[self.parameters[position].group]
        if isinstance(self._local, torch.optim.Adam | torch.optim.AdamW):
            return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        if self._is_sgd:
            return ["momentum"] if group["momentum"] else []
        raise InvalidValueError(
            f"the checkpoint holds the state of another kind of optimizer than {self.kind}, and only Adam, AdamW and "
            "SGD can take that; use the same optimizer, or leave this one out with ignore="
        )

    def new_slot(self, position: int, shape: Shape | None, dtype: str | None) -> torch.Tensor:
        tensor = self._tensors[position].detach()
        native = tensor.dtype if dtype is None else getattr(torch, dtype)
        if shape is None:
            return torch.empty_like(tensor, dtype=native)
        # As the optimizers themselves make them: a factored slot of a DTensor is a DTensor, and a scalar is not.
        return tensor.new_zeros(shape, dtype=native) if shape else torch.empty((), dtype=native, device=tensor.device)

    def restore(self, restored: Restored) -> Optimizer:
        for number, values in restored.hyperparameters.items():
            for owner in (self._optimizer, self._local):
                hyperparameters.write(owner.param_groups[number], values)
        for position, (slots, progress) in restored.parameters.items():
            tensor = self._tensors[position]
            state = {key: _on_device(value, tensor.device) for key, value in slots.items()}
            if self._is_sgd and "momentum" in state:
                state["momentum_buffer"] = state.pop("momentum")
            if "step" in progress.details or (restored.counters is None and "exp_avg" in state):
                state["step"] = self._step(position, progress)
            if state:
                self._local.state[tensor] = state
            else:
                self._local.state.pop(tensor, None)
        return self._optimizer

    def _step(self, position: int, progress: Progress) -> Any:
        tensor, group = self._tensors[position], self._optimizer.param_groups[self.parameters[position].group]
        form = progress.details.get("step", "float32")
        own = self._local.state.get(tensor, {}).get("step", 0)
        count = own if progress.step is None else progress.step
        if form in ("int", "float"):
            return int(count) if form == "int" else float(count)
        on_device = group.get("capturable") or group.get("fused")
        dtype = torch.float32 if group.get("fused") else getattr(torch, dtypes.canonical(form))
        if isinstance(own, torch.Tensor) and own.dtype == dtype:
            return own.fill_(int(count))  # a captured step holds on to the tensor
        return torch.tensor(int(count), dtype=dtype, device=tensor.device if on_device else "cpu")


def _on_device(value: Any, device: torch.device) -> Any:
    """Tensors inside a list, as in L-BFGS's history, are loaded on the CPU."""
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    if type(value) is dict:
        return {key: _on_device(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value
