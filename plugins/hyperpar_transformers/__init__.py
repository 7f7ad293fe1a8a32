"""Ready rules for the models of transformers. Importing this module imports neither transformers nor PyTorch."""

from hyperpar.checkpoint.rules import Proposal, RuleProvider, RuleRequest
from hyperpar.platform import ConfigFinder, hookimpl
from hyperpar_transformers.configs import find_configs


@hookimpl
def hyperpar_config_finders() -> list[ConfigFinder]:
    """Lets a save record the configs of transformers' and PEFT's models."""
    return [ConfigFinder("transformers", find_configs)]


@hookimpl(tryfirst=True)
def hyperpar_rule_providers() -> list[RuleProvider]:
    """It comes first, so that another framework's model is not yet under PyTorch's names."""
    return [RuleProvider("transformers", _propose)]


def _propose(request: RuleRequest) -> Proposal | None:
    from hyperpar_transformers.provider import propose

    return propose(request)
