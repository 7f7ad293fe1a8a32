"""Tells the user when a checkpoint leaves in doubt which of its models an optimizer trains."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from hyperpar.formats.saved_optimizers import find_optimizers, is_recorded_model, names_a_copy
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.state.names import endings_by_prefix, some_names


class PairedOptimizer(Protocol):
    """An optimizer that has been given a model, whether it is stored under hyperpar's names or PyTorch's."""

    @property
    def name(self) -> str: ...

    @property
    def prefix(self) -> str: ...

    @property
    def model_prefix(self) -> str: ...

    @property
    def parameters(self) -> Collection[str]: ...


def other_models(metadata: Metadata, weights: Mapping[str, StoredTensor], optimizer: PairedOptimizer) -> list[str]:
    """The other prefixes that have all the optimizer's parameters, in the same shapes.

    There are none if the save recorded which model the optimizer trains.

    Args:
        metadata: The checkpoint's.
        weights: Its tensors, without the optimizers' slots, which have the parameters' names and shapes too.
        optimizer: The optimizer.
    """
    if not optimizer.model_prefix or is_recorded_model(metadata, optimizer.prefix, optimizer.model_prefix):
        return []
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    wanted = {name: shapes.get(optimizer.model_prefix + name) for name in optimizer.parameters}
    candidates = [prefix for prefix in endings_by_prefix(shapes, wanted) if prefix != optimizer.model_prefix]
    return [prefix for prefix in candidates if all(shapes.get(prefix + name) == wanted[name] for name in wanted)]


def notes_on_model(metadata: Metadata, optimizer: PairedOptimizer, other_prefixes: Iterable[str]) -> list[str]:
    """A line if the keys do not say which of several models, which all fit, the optimizer trains."""
    others = [f"{prefix}*" for prefix in other_prefixes if not names_a_copy(prefix)]
    is_named_after_model = optimizer.name.startswith(f"{optimizer.model_prefix.removesuffix('.')}_")
    if not others or is_named_after_model:
        return []
    return [
        f"{optimizer.name} of {metadata.location} is taken to train {optimizer.model_prefix}*, though "
        f"{some_names(others)} would fit too. If that is wrong, name it after its model with a Rename rule, as "
        "critic_optimizer is after critic"
    ]


def notes_on_models(metadata: Metadata) -> list[str]:
    """The same, for every optimizer that has hyperpar's names."""
    optimizers = find_optimizers(metadata)
    of_optimizers = tuple(optimizer.prefix for optimizer in optimizers if optimizer.prefix)
    weights = {name: tensor for name, tensor in metadata.tensors.items() if not name.startswith(of_optimizers)}
    notes = []
    for optimizer in optimizers:
        notes += notes_on_model(metadata, optimizer, other_models(metadata, weights, optimizer))
    return notes
