"""Ready rules for the models of transformers. Importing this module imports neither transformers nor PyTorch."""

from hyperpar.platform import ConfigFinder, hookimpl
from hyperpar_transformers.configs import find_configs


@hookimpl
def hyperpar_config_finders() -> list[ConfigFinder]:
    """Lets a save record the configs of transformers' and PEFT's models."""
    return [ConfigFinder("transformers", find_configs)]
