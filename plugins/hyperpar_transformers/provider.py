"""Answers a request for the rules that `"auto"` stands for."""

import sys
from collections.abc import Iterator

from hyperpar.checkpoint.rules import Proposal, RuleRequest
from hyperpar_transformers.converting import propose_for_converting
from hyperpar_transformers.fitting import Files
from hyperpar_transformers.loading import propose_for_loading
from hyperpar_transformers.models import find_models
from hyperpar_transformers.saving import propose_for_saving


def propose(request: RuleRequest) -> Proposal | None:
    """Joins the proposals for all the models of transformers that the request holds."""
    proposals = list(_proposals(request))
    if not proposals:
        return None
    return Proposal(
        rules=[rule for own in proposals for rule in own.rules],
        notes=[note for own in proposals for note in own.notes],
        spare=[name for own in proposals for name in own.spare],
        absent=[name for own in proposals for name in own.absent],
        omitted_ties={alias: name for own in proposals for alias, name in own.omitted_ties.items()},
        aliases=[name for own in proposals for name in own.aliases],
    )


def _proposals(request: RuleRequest) -> Iterator[Proposal]:
    if request.is_conversion:
        yield from propose_for_converting(request)
        return
    if "transformers.modeling_utils" not in sys.modules:  # so the state cannot hold such a model
        return
    models = find_models(request)
    if request.stored is None:
        yield from map(propose_for_saving, models)
        return
    files = Files(request.stored)
    for model in models:
        # With several models, it cannot be told which of them a checkpoint without keys is for.
        yield propose_for_loading(model, files, request, may_move=len(models) == 1)
