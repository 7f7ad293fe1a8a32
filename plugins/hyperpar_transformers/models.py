"""Finds the models of transformers in a state, and the keys of their tensors."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hyperpar.checkpoint.rules import RuleRequest
from hyperpar.layout import Shape
from hyperpar.metadata import StoredTensor, enclosing_names, is_under
from hyperpar.platform.registry import unwrap_name
from hyperpar.platform.trainable import Trainable

# PEFT keeps a layer that it adapts, or copies, in such an attribute.
_PEFT_PARTS = frozenset({"base_layer", "original_module"})


@dataclass(frozen=True)
class Model:
    """A model at its place in a state.

    Args:
        module: The `PreTrainedModel`.
        prefix: How the names of its tensors begin. It is empty, or ends with a dot.
        tensors: What the state has there, by the rest of the name.
        names: For each key that the state has, that rest. An adapter's tensors have no key.
    """

    module: Any
    prefix: str
    tensors: Mapping[str, StoredTensor]
    names: Mapping[str, str]

    @cached_property
    def all_keys(self) -> set[str]:
        """Also those that the state leaves out, such as the frozen weights."""
        return {*self.names, *_own_tensors(self.module)}


def find_models(request: RuleRequest) -> list[Model]:
    """The outermost models within the state's objects. Pipeline stages that rules have given one name count as one."""
    places = {place for name in request.tensors for place in enclosing_names(name.rpartition(".")[0])}
    models: dict[str, Model] = {}
    for name, value in request.objects:
        for path, module in _outermost_models(value.model if isinstance(value, Trainable) else value):
            place = _place_of(name, path, places)
            prefix = _moved_prefix(request.tensors, name, module) if place is None else as_prefix(place)
            if prefix is not None and not any(prefix.startswith(other) for other in models):
                adapters = getattr(module, "peft_config", None) or ()
                tensors = tensors_under(request.tensors, prefix)
                names = {key_of(own): own for own in tensors if not any(part in adapters for part in own.split("."))}
                models[prefix] = Model(module, prefix, tensors, names)
    return list(models.values())


def key_of(name: str) -> str:
    """Takes out what PEFT adds to a name."""
    return ".".join(part for part in name.split(".") if part not in _PEFT_PARTS)


def bare_path(path: str) -> str:
    """Takes out what any wrapper adds to a module's path."""
    return key_of(unwrap_name(path))


def own_shapes(module: Any) -> dict[str, Shape]:
    return {key: tuple(tensor.shape) for key, tensor in _own_tensors(module).items()}


def as_prefix(place: str) -> str:
    return f"{place}." if place else ""


def tensors_under(tensors: Mapping[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def count_prefixes(names: Iterable[str], keys: Collection[str]) -> Counter[str]:
    """For each prefix, how many of the keys are among the names that have it."""
    counts: Counter[str] = Counter()
    for name in names:
        parts = name.split(".")
        for length in range(len(parts)):
            if bare_path(".".join(parts[length:])) in keys and bare_path(parts[length]):
                counts[as_prefix(".".join(parts[:length]))] += 1
    return counts


def _outermost_models(value: object) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, sys.modules["torch"].nn.Module):
        return
    pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
    found: list[str] = []
    for path, module in value.named_modules(remove_duplicate=False):
        if isinstance(module, pretrained) and not any(is_under(path, outer) for outer in found):
            found.append(path)
            yield path, module


def _place_of(name: str, path: str, places: Collection[str]) -> str | None:
    """A wrapper's step is not in the state's names, but a program's own module may be called `module` too."""
    candidates = [name]
    for part in path.split(".") if path else ():
        longer = [as_prefix(place) + part for place in candidates]
        candidates = longer if unwrap_name(part) else longer + candidates
    return next((place for place in candidates if place in places), None)


def _moved_prefix(tensors: Mapping[str, StoredTensor], name: str, module: Any) -> str | None:
    """Where the rules before `"auto"` have put a model that is inside an object."""
    keys = _own_tensors(module)
    counts = count_prefixes((own for own in tensors if is_under(own, name)), keys)
    # A frozen twin of a model that trains has no tensors in the state, and must not claim the other's.
    is_in_state = any(parameter.requires_grad for parameter in module.parameters())
    return max(counts, key=counts.__getitem__) if counts and is_in_state else None


def _own_tensors(module: Any) -> dict[str, Any]:
    """It does not call `state_dict`, which may communicate."""
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {bare_path(name): tensor for name, tensor in tensors}
