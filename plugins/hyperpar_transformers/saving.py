"""The rules that give a model its published names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from hyperpar.checkpoint.rules import Proposal, Rule
from hyperpar.metadata import StoredTensor
from hyperpar_transformers import internals
from hyperpar_transformers.models import Model, bare_path
from hyperpar_transformers.operations import add_steps
from hyperpar_transformers.pairings import Pairing
from hyperpar_transformers.patterns import rules_for
from hyperpar_transformers.steps import Tensor
from hyperpar_transformers.tables import table_of

# For each model, what its last proposal was made from, and that proposal.
_last_proposals: "WeakKeyDictionary[Any, tuple[object, Proposal]]" = WeakKeyDictionary()


def propose_for_saving(model: Model) -> Proposal:
    table = table_of(model.module)
    unchanged = _keys_of_adapter(model)
    inputs = (model.prefix, model.tensors, unchanged, table.signature())
    last_inputs, proposal = _last_proposals.get(model.module, (None, Proposal()))
    if inputs != last_inputs:
        pairings = [pairing for pairing in table.published(model.all_keys) if unchanged.isdisjoint(pairing.keys)]
        rules = as_rules(model, pairings, stored={})
        proposal = Proposal(rules, aliases=aliases_of(model))
        _last_proposals[model.module] = (inputs, proposal)
    return proposal


def aliases_of(model: Model) -> list[str]:
    """The names that `save_pretrained` leaves out if they are tied, in the order in which it does."""
    keys = matching(model.names, internals.alias_patterns(model.module))
    return [model.prefix + model.names[key] for key in sorted(keys) if key == model.names[key]]


def _keys_of_adapter(model: Model) -> set[str]:
    """The base weights that PEFT may save with an adapter: those that train, and adapted or resized embeddings.

    They keep their names, since PEFT would pass over any others in an export.
    """
    if not getattr(model.module, "peft_config", None) or len(model.names) == len(model.tensors):
        return set()
    vocabulary = getattr(model.module.config.get_text_config(), "vocab_size", None)
    embeddings = {key for key, name in model.names.items() if model.tensors[name].shape[:1] == (vocabulary,)}
    return embeddings | {bare_path(name) for name, own in model.module.named_parameters() if own.requires_grad}


def as_rules(model: Model, pairings: Iterable[Pairing], stored: Mapping[str, StoredTensor]) -> list[Rule]:
    """A tensor keeps its name unless it is in a pairing of which the state has every key.

    Raises:
        InvalidValueError: If an operation has no box form.
    """
    tensors = {name: Tensor(name, tensor.shape) for name, tensor in model.tensors.items()}
    for pairing in in_state(model, pairings):
        add_steps(pairing, [tensors[model.names[key]] for key in pairing.keys], model.module.config, stored)
    return rules_for(list(tensors.values()), model.prefix)


def in_state(model: Model, pairings: Iterable[Pairing]) -> list[Pairing]:
    return [pairing for pairing in pairings if all(key in model.names for key in pairing.keys)]


def matching(keys: Iterable[str], patterns: Iterable[str]) -> list[str]:
    expressions = [re.compile(pattern) for pattern in patterns]
    return [key for key in keys if any(expression.search(key) for expression in expressions)]
