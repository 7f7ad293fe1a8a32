"""Everything that the plugin uses of transformers' private API. `tests/tools/test_auto_tables.py` guards it."""

import re
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# `from_pretrained` passes over these stored keys if the model has such a buffer, since it now computes them.
_FORMER_BUFFERS = {"rotary_emb.inv_freq": r"rotary_emb\.inv_freq", "position_ids": r"(^|\.)position_ids$"}
_LOADING = "transformers.core_model_loading"


def has_tables() -> bool:
    """They came with transformers 5."""
    return find_spec("transformers.conversion_mapping") is not None


def own_class(module: Any) -> Any:
    """FSDP2 gives a module a subclass of its own, which transformers would take for custom code."""
    return next(
        candidate
        for candidate in type(module).__mro__
        if not any(base.__module__.startswith("torch.distributed") for base in candidate.__mro__)
    )


def transforms_for_loading(model: Any, key_of: Callable[[str], str]) -> list[Any]:
    """Fresh copies of all that may apply to a model's files. `key_of` takes wrappers out of a module's path."""
    quantizer = getattr(model, "hf_quantizer", None)
    usual = _mapping(_unwrapped(model, key_of), hf_quantizer=quantizer)
    known = {describe(transform) for transform in usual}
    # These come from the `key_mapping` of `from_pretrained`.
    return [transform for transform in _used_transforms(model) or () if describe(transform) not in known] + usual


def transforms_for_saving(model: Any, key_of: Callable[[str], str]) -> list[Any]:
    """Fresh copies of those that `save_pretrained` would reverse."""
    used = _used_transforms(model)
    if used is not None:
        return used
    prefix_change = getattr(import_module(_LOADING), "PrefixChange", ())
    usual = _mapping(_unwrapped(model, key_of), add_legacy=False)
    return [transform for transform in usual if not isinstance(transform, prefix_change)]


def reverse(transform: Any) -> Any:
    """A transform from keys to stored keys. A converter keeps its operations, since not all have a reverse."""
    if not operations(transform):
        return transform.reverse_transform()
    sources = list(getattr(transform, "_original_target_patterns", transform.target_patterns))
    targets = list(getattr(transform, "_original_source_patterns", transform.source_patterns))
    result = type(transform)(source_patterns=sources, target_patterns=targets, operations=transform.operations)
    for name in ("scope_prefix", "base_model_prefix"):
        if hasattr(transform, name):
            setattr(result, name, getattr(transform, name))
    return result


def operations(transform: Any) -> tuple[Any, ...]:
    """A mere renaming has none."""
    return tuple(getattr(transform, "operations", ()))


def describe(transform: Any) -> str:
    """Text that is equal for transforms that do the same."""
    settings = [(type(operation), vars(operation)) for operation in operations(transform)]
    return repr((transform, getattr(transform, "scope_prefix", None), getattr(transform, "offset", None), settings))


def builtin_name(operation: Any) -> str | None:
    """The name of the class whose `convert` an operation has, if that is among transformers' basic ones."""
    owner = next(candidate for candidate in type(operation).__mro__ if "convert" in vars(candidate))
    return owner.__name__ if owner.__module__ == _LOADING else None


def in_loading_order(keys: Iterable[str]) -> list[str]:
    """Some renamings act only once they have seen a certain key, so the order matters."""
    return sorted(keys, key=import_module(_LOADING).dot_natural_key)


def renamings_of_version_4(model: Any) -> dict[str, str]:
    """For each expression that may match a stored key, its replacement."""
    return dict(getattr(model, "_checkpoint_conversion_mapping", None) or {})


def declared_ties(model: Any) -> Mapping[str, str]:
    """For each key that the config ties to another, the other. transformers 4 does not say."""
    return getattr(model, "all_tied_weights_keys", None) or {}


def alias_patterns(model: Any) -> list[str]:
    """Expressions for the keys that `save_pretrained` leaves out if they are tied to another."""
    return [
        f"{path}.{pattern}" if path else pattern
        for path, module in model.named_modules()
        for pattern in vars(module).get("_tied_weights_keys", getattr(type(module), "_tied_weights_keys", None)) or ()
        if isinstance(pattern, str)
    ]


def spare_patterns(model: Any) -> list[str]:
    """Expressions for the stored keys that `from_pretrained` passes over without a word."""
    buffers = [name for name, _ in model.named_buffers()]
    former = [pattern for end, pattern in _FORMER_BUFFERS.items() if any(name.endswith(end) for name in buffers)]
    unsaved = [
        f"{path}.{name}".removeprefix(".").removeprefix(f"{model.base_model_prefix}.")
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    ]
    # transformers 4 also passes over any buffer that the model no longer saves.
    former += [] if has_tables() else [rf"(^|\.){re.escape(key)}$" for key in unsaved]
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *former]


def absent_patterns(model: Any) -> list[str]:
    """Expressions for the keys that a model's files need not have."""
    never_saved = [f"^{re.escape(key)}$" for key in model._keys_to_ignore_on_save or ()]
    return [*(model._keys_to_ignore_on_load_missing or ()), *never_saved]


def _mapping(model: Any, **options: Any) -> list[Any]:
    return list(import_module("transformers.conversion_mapping").get_model_conversion_mapping(model, **options))


def _used_transforms(model: Any) -> list[Any] | None:
    """Those that `from_pretrained` applied, if it made the model. Using a transform changes it, so they are copied."""
    used: list[Any] | None = deepcopy(getattr(model, "_weight_conversions", None))
    return used


def _unwrapped(model: Any, key_of: Callable[[str], str]) -> Any:
    """A stand-in whose sub-models have their own classes and paths again, since the tables go by both."""
    pretrained = import_module("transformers.modeling_utils").PreTrainedModel

    def stand_in(module: Any) -> Any:
        if not isinstance(module, pretrained):
            return module
        result = object.__new__(own_class(module))
        vars(result).update(vars(module))
        return result

    modules = [(key_of(path), stand_in(module)) for path, module in model.named_modules()]
    # The root is not among its own modules, since a cycle would keep the weights alive until the next collection.
    root = stand_in(model)
    vars(root)["named_modules"] = lambda *arguments, **options: iter(modules)
    return root
