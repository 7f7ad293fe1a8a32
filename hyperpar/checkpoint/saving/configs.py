"""Asks the plugins for the configs of a state's models. Only an export uses them."""

import logging
from collections.abc import Mapping

from hyperpar.hooks.plugins import declared_by_name
from hyperpar.platform.configs import ConfigFinder
from hyperpar.platform.registry import unwrap_name
from hyperpar.platform.trainable import Trainable
from hyperpar.state.leaves import Leaves

_log = logging.getLogger("hyperpar")


def find_configs(leaves: Leaves) -> dict[str, dict[str, str]]:
    """The text of each config file, by the name of its model in the state."""
    configs: dict[str, dict[str, str]] = {}
    for finder in declared_by_name("hyperpar_config_finders", ConfigFinder).values():
        for name, value in leaves.objects:
            model = value.model if isinstance(value, Trainable) else value
            for path, files in _found(finder, name, model).items():
                model_name = ".".join(part for part in (name, unwrap_name(path)) if part)
                configs.setdefault(model_name, dict(files))
    return configs


def _found(finder: ConfigFinder, name: str, value: object) -> Mapping[str, Mapping[str, str]]:
    try:
        return finder.find(value)
    except Exception as error:  # a checkpoint matters more than an export that needs no options
        _log.info("the config of %s is not recorded, so an export will need --assets: %r", name or "the state", error)
        return {}
