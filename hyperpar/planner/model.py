"""A model as the cost formulas see it: modules in the order that data flows, each a run of blocks of weights."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

Partition = tuple[tuple[int, ...], ...]
"""Layers by virtual chunk, then by stage."""
Role = Literal["encoder", "projector", "main"]


class Weight(NamedTuple):
    outputs: int
    inputs: int = 1
    split: int | None = None
    """The dim that tensor parallelism cuts: 0 for outputs, 1 for inputs."""
    uses: float = 0
    """How many times each token is multiplied by it: 0 for a table or a vector, top-k for experts."""
    experts: int = 0
    is_tied: bool = False
    """Whether it is the embedding again."""

    @property
    def parameters(self) -> int:
        return 0 if self.is_tied else prod((self.outputs, self.inputs, self.experts or 1))


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    causal: bool = True
    window: int | None = None
    context: int | None = None
    """For cross-attention, the number of keys."""


@dataclass(frozen=True)
class Block:
    """A layer, an embedding or a head. Activations are the elements that one token keeps for the backward pass."""

    weights: tuple[Weight, ...] = ()
    hidden_size: int = 0
    attention: tuple[Attention, ...] = ()
    residual_activations: float = 0
    """Split only by sequence parallelism."""
    split_activations: float = 0
    logits: int = 0
    reductions: float = 0
    """All-reduces of the hidden state in a tensor-parallel forward pass."""

    @cached_property
    def parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights)

    @cached_property
    def routing(self) -> tuple[int, float]:
        """The number of experts, and how many each token goes to."""
        return next(
            ((weight.experts, weight.uses) for weight in self.weights if weight.experts and weight.uses), (0, 0)
        )


@dataclass(frozen=True)
class Module:
    name: str
    layers: tuple[Block, ...]
    role: Role = "main"
    before: tuple[Block, ...] = ()
    """What goes with the first layer, such as an embedding."""
    after: tuple[Block, ...] = ()
    model_id: str | None = None
    frozen: bool = False
    seq_len: int | None = None
    """None for the run's."""
    partition: Partition | None = None
    recompute_layers: int | None = None
    """On each stage; None for the run's."""
    uncosted: str | None = None
    """Why its size is unknown, if it is."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (*self.before, *self.layers, *self.after)

    @property
    def parameters(self) -> int | None:
        return None if self.uncosted else sum(block.parameters for block in self.blocks)


@dataclass(frozen=True)
class Model:
    modules: tuple[Module, ...]

    @property
    def parameters(self) -> int:
        """Of the modules whose size is known."""
        return sum(module.parameters or 0 for module in self.modules)

    @property
    def main(self) -> Module:
        return [module for module in self.modules if module.role == "main"][-1]

    @cached_property
    def distinct_blocks(self) -> tuple[Block, ...]:
        return tuple(dict.fromkeys(block for module in self.modules for block in module.blocks))
