"""Puts a provider's findings together."""

from collections.abc import Collection, Sequence

from hyperpar.checkpoint.rules import Proposal
from hyperpar_layers.changes import Changes
from hyperpar_layers.gpt2 import Conv1dLayers
from hyperpar_layers.names import child_of, last_part, parent_of
from hyperpar_layers.survey import Survey


def proposal_for(
    survey: Survey, changes: Changes, names: Collection[str], notes: Sequence[str], absent: Sequence[str]
) -> Proposal:
    """Makes the proposal.

    Args:
        survey: The provider's survey of the checkpoint.
        changes: Those that are to be made.
        names: All the tensors that are the provider's concern.
        notes: As in the result.
        absent: Likewise.
    """
    rules = survey.rules_for(changes)
    trials = survey.request.trace_rules(rules)
    conv1d_layers = Conv1dLayers(survey.request, trials, names)

    # PyTorch's batch norms count their batches, which matters only if their momentum is None.
    means = (stored for name in changes for stored in trials[name].stored if last_part(stored) == "running_mean")
    counts = (survey.checkpoint.spelling(child_of(parent_of(mean), "num_batches_tracked")) for mean in means)
    spare = [*(count for count in counts if count in survey.checkpoint), *conv1d_layers.masks()]
    return Proposal(rules, conv1d_layers.last_rules(), notes, spare=spare, absent=absent)
