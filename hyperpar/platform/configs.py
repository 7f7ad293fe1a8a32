"""How a plugin tells a save the configs of a model, so that an export can write them beside the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ConfigFinder:
    """A source of models' configs. A plugin declares it through the hook `hyperpar_config_finders`.

    Args:
        name: The library whose models it knows, such as `transformers`.
        find: Takes an object of the state, and returns the text of each config file by the file's name, for each model
            that it knows there. A model goes by its dotted path within the object, which is empty for the object
            itself. It is called for every object of every save, on every rank, so it must be quick and must not
            communicate. If it raises, the save goes on without those configs.
    """

    name: str
    find: Callable[[object], Mapping[str, Mapping[str, str]]]
