"""The rules that give a model its published names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from hyperpar.checkpoint.rules import Proposal, Rule
from hyperpar.metadata import StoredTensor
from hyperpar_transformers import internals
from hyperpar_transformers.models import Model
from hyperpar_transformers.operations import add_steps
from hyperpar_transformers.pairings import Pairing
from hyperpar_transformers.patterns import rules_for
from hyperpar_transformers.steps import Tensor
from hyperpar_transformers.tables import table_of

# For each model, what its last proposal was made from, and that proposal.
_last_proposals: "WeakKeyDictionary[Any, tuple[object, Proposal]]" = WeakKeyDictionary()


def propose_for_saving(model: Model) -> Proposal:
    table = table_of(model.module)
    inputs = (model.prefix, model.tensors, table.signature())
    last_inputs, proposal = _last_proposals.get(model.module, (None, Proposal()))
    if inputs != last_inputs:
        rules = as_rules(model, table.published(model.all_keys), stored={})
        aliases = matching(model.names, internals.alias_patterns(model.module))
        proposal = Proposal(rules, aliases=[model.prefix + model.names[key] for key in sorted(aliases)])
        _last_proposals[model.module] = (inputs, proposal)
    return proposal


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
