"""Proposes the rules that give a conversion the conventions of a `--like` that a Flax program saved."""

from dataclasses import replace

from hyperpar.checkpoint.rules import Proposal, RuleRequest
from hyperpar.metadata import Metadata
from hyperpar_jax.layers.kernels import Kernels
from hyperpar_jax.layers.provider import find_layers, flax_sources, modules_of
from hyperpar_layers.like import Counterparts
from hyperpar_layers.survey import Survey


def propose_for_like(source: RuleRequest, like: RuleRequest) -> Proposal | None:
    modules = modules_of(flax_sources(like))
    layers = find_layers(like, modules)
    if not layers:
        return None
    changes = {name: change for layer in layers.values() for name, change in layer.changes.items()}
    counterparts = Counterparts(source, like, changes)

    # The source's shapes tell what kind of layer a kernel belongs to, as they would in a load.
    stored = Metadata(format="", location="", tensors=counterparts.under_likes_names())
    survey = Survey(replace(like, stored=stored), list(layers.values()), ())
    with_kernels = [modules[module] for module in layers if "kernel" in modules[module]]
    kernels = Kernels(survey, with_kernels, counterparts.rules_undoing)
    paired = set(counterparts.partners.values())
    for kernel in (tensors["kernel"] for tensors in with_kernels):
        del changes[kernel]
        if kernel in paired:
            changes |= kernels.changes(kernel)
    return Proposal(last_rules=counterparts.rules_undoing(changes), notes=kernels.notes())
