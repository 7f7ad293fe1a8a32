"""Small optimizers, each with one habit of a well-known one, and the means to compare runs of them."""

from collections import OrderedDict

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, Replicate, Shard

import hyperpar as hp

WIDTH = 4


def network(seed=0, width=WIDTH, dtype=torch.float32):
    """Its two weights have one shape, so nothing but their names tells them apart."""
    torch.manual_seed(seed)
    layers = OrderedDict(first=nn.Linear(width, width), act=nn.Tanh(), second=nn.Linear(width, width))
    return nn.Sequential(layers).to(dtype)


def backward(model):
    weight = next(model.parameters())
    width = weight.shape[1]
    inputs = torch.linspace(-1, 1, 2 * width).reshape(2, width).to(weight.dtype)
    model.zero_grad()
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    return loss


def train(state, steps=3):
    for _ in range(steps):
        backward(state["model"])
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def weights(state):
    whole = {name: getattr(own, "full_tensor", own.detach)() for name, own in state["model"].named_parameters()}
    return {name: tensor.tolist() for name, tensor in whole.items()}


def load(path, state, **options):
    """Loads, and returns the report's notes."""
    reports = []
    hp.load(path, state, on_report=reports.append, **options)
    return reports[0].notes


class SharpnessAware(optim.Optimizer):
    """Holds an inner Adam that shares its groups, and that its `state_dict` leaves out."""

    def __init__(self, params, rho=0.05, **options):
        super().__init__(params, {"rho": rho, **options})
        self.base_optimizer = optim.Adam(self.param_groups, **options)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                parameter.grad += group["rho"] * (parameter - state.get("previous", parameter))
                state["previous"] = parameter.clone()
        self.base_optimizer.step()


class RelinkingSharpnessAware(SharpnessAware):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


class Lookahead(optim.Optimizer):
    """Has slow weights in a state of its own, a counter, and a `state_dict` that has only the inner optimizer's."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner
        self.param_groups = inner.param_groups
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            slow = self.state[parameter].setdefault("slow", parameter.clone())
            parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return self.inner.state_dict() | {"step": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict.pop("step")
        self.inner.load_state_dict(state_dict)
        self.state.clear()


class RenamingLookahead(Lookahead):
    """Its `state_dict` renames the inner state, and knows the slow weights by ids that no other process has."""

    def state_dict(self):
        packed = super().state_dict()
        packed["fast_state"] = packed.pop("state")
        return packed | {"slow_state": {id(parameter): slots for parameter, slots in self.state.items()}}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict | {"state": state_dict["fast_state"]})
        self.state.update(state_dict["slow_state"])


class Clipping(optim.Optimizer):
    """Shares the inner optimizer's state and groups, and inherits its `state_dict`."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner
        self.state = inner.state
        self.param_groups = inner.param_groups

    def step(self):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.1)
        self.inner.step()


class Warmup:
    """No `Optimizer` at all. Its `state_dict` nests the inner one's, beside a list that grows."""

    def __init__(self, inner):
        self.inner = inner
        self.rates = []

    def step(self):
        self.rates.append(torch.tensor(0.01 * (1 + len(self.rates))))
        self.inner.param_groups[0]["lr"] = sum(self.rates).item()
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "rates": self.rates}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])
        self.rates = state_dict["rates"]


class Combined(optim.Optimizer):
    """Gives matrices to one optimizer and vectors to another."""

    def __init__(self, params):
        params = list(params)
        matrices = optim.SGD([own for own in params if own.dim() == 2], 0.1, momentum=0.9)
        self.optimizers = [matrices, optim.Adam([own for own in params if own.dim() == 1], 0.1)]
        self.param_groups = [group for inner in self.optimizers for group in inner.param_groups]

    def step(self):
        for inner in self.optimizers:
            inner.step()

    def state_dict(self):
        return {"optimizers": [inner.state_dict() for inner in self.optimizers]}

    def load_state_dict(self, state_dict):
        for inner, own in zip(self.optimizers, state_dict["optimizers"], strict=True):
            inner.load_state_dict(own)


class Chained(Combined):
    """Its `state_dict` is a list."""

    def state_dict(self):
        return super().state_dict()["optimizers"]

    def load_state_dict(self, state_dict):
        super().load_state_dict({"optimizers": state_dict})


class Counting(optim.SGD):
    """Keeps a count in its `state`, under a key that is no parameter."""

    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= self.state["count"]
        super().step()


class Compressing(optim.Adam):
    """Its `state_dict` has the slots in another form than it uses."""

    def state_dict(self):
        packed = super().state_dict()
        packed["state"] = {number: {"boxed": dict(slots)} for number, slots in packed["state"].items()}
        return packed

    def load_state_dict(self, state_dict):
        state = {number: slots["boxed"] for number, slots in state_dict["state"].items()}
        super().load_state_dict(state_dict | {"state": state})


class Projector:
    """An object within a slot, as GaLore has."""

    def __init__(self):
        self.scale = None

    def project(self, gradient):
        self.scale = gradient.abs() if self.scale is None else self.scale + gradient.abs()
        return gradient / (1 + self.scale)

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state_dict):
        self.scale = state_dict["scale"]


class Projecting(optim.Optimizer):
    """It also counts each element's steps, and has a slot whose key hyperpar uses itself."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(projector=Projector(), step=torch.zeros_like(parameter), shared=1.0)
            state["step"] += parameter.grad > 0
            state["shared"] /= 2
            parameter -= state["shared"] * state["projector"].project(parameter.grad) / (1 + state["step"])


class WithMasters:
    """Updates float32 copies of the weights, which have no names, and which its `state_dict` leaves out."""

    def __init__(self, params):
        self.weights = list(params)
        self.inner = optim.AdamW([own.detach().float() for own in self.weights], 0.01)
        self.param_groups = self.inner.param_groups

    def step(self):
        step_on_masters(self.inner, self.weights)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


@torch.no_grad()
def step_on_masters(optimizer, model_weights):
    pairs = list(zip(optimizer.param_groups[0]["params"], model_weights, strict=True))
    for master, weight in pairs:
        master.grad = weight.grad.float()
    optimizer.step()
    for master, weight in pairs:
        weight.copy_(master)


class Preconditioned(optim.Optimizer):
    """As Shampoo and SOAP do, it keeps a list with a square factor for each dim. Under FSDP2 those are DTensors."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["factors"] = [_factor(parameter, dim) for dim in range(parameter.dim())]
                state["extra"] = {"sum": torch.zeros(3), "last": torch.zeros_like(parameter), "unused": None}
            gradient = _whole(parameter.grad).reshape(len(parameter), -1)
            for factor, product in zip(state["factors"], (gradient @ gradient.T, gradient.T @ gradient), strict=False):
                factor += _spread(product, factor)
            state["extra"]["sum"] += gradient.abs().max()
            scale = 1 + state["extra"]["sum"][0].item() + sum(_whole(own).max().item() for own in state["factors"])
            parameter -= self.param_groups[0]["lr"] * (parameter.grad + state["extra"]["last"]) / scale
            state["extra"]["last"].copy_(parameter.grad)


def _factor(parameter, dim):
    factor = torch.zeros(parameter.shape[dim], parameter.shape[dim])
    if not isinstance(parameter, DTensor):
        return factor
    mesh = parameter.device_mesh
    placements = [Shard(1) if dim == 0 and own.is_shard() else Replicate() for own in parameter.placements]
    return DTensor.from_local(factor, mesh, [Replicate()] * mesh.ndim).redistribute(placements=placements)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _spread(whole, like):
    if not isinstance(like, DTensor):
        return whole
    mesh = like.device_mesh
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(placements=like.placements)


class Owned(optim.Optimizer):
    """As Muon does, it updates each parameter on one rank, which alone has its momentum."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        distributed = torch.distributed
        rank, size = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        for position, parameter in enumerate(self.param_groups[0]["params"]):
            if position % size == rank:
                momentum = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
                momentum.data.lerp_(parameter.grad, 0.3)
                norms = self.state[parameter].setdefault("norms", [])
                norms.append(momentum.norm())
                parameter -= self.param_groups[0]["lr"] * momentum / (1 + sum(norms))
            if size > 1:
                distributed.broadcast(parameter, position % size)
