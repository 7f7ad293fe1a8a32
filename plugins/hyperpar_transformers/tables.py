"""Pairs a model's keys with stored keys, as `save_pretrained` and `from_pretrained` do. No tensor is involved."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar_transformers import internals
from hyperpar_transformers.models import bare_path
from hyperpar_transformers.pairings import INDEX, Pairing

# Renamings expect a number where a list has its index. This one is in no real key.
_MARKED_INDEX = "918273645"
_NUMBER = re.compile(r"(\d+)")
_LEGACY_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def table_of(module: Any) -> "Table":
    return Table(module) if internals.has_tables() else _Version4Table(module)


class Table:
    """A model's conversions."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def signature(self) -> tuple[str, ...]:
        """It changes whenever the published names may."""
        return tuple(map(internals.describe, internals.transforms_for_saving(self._module, bare_path)))

    def published(self, keys: Iterable[str]) -> list[Pairing]:
        """How `save_pretrained` stores these keys. One that is fused with a key that is not among them is left out."""
        forward = internals.transforms_for_saving(self._module, bare_path)
        transforms = _Transforms([internals.reverse(transform) for transform in reversed(forward)])
        pairings = []
        fused: dict[str, tuple[Any, dict[str, str]]] = {}
        for key in internals.in_loading_order(keys):
            converted, converter, pattern = transforms.convert(key)
            if converter is None:
                pairings.append(Pairing((key,), (transforms.rename(key),)))
            else:
                fused.setdefault(converted, (converter, {}))[1][pattern] = key

        for converted, (converter, members) in fused.items():
            if len(members) == len(converter.source_patterns):
                own_keys = tuple(members[pattern] for pattern in converter.source_patterns)
                marked = [name.replace(INDEX, _MARKED_INDEX) for name in _siblings(converted, converter)]
                stored_keys = tuple(transforms.rename(name).replace(_MARKED_INDEX, INDEX) for name in marked)
                pairings.append(Pairing(own_keys, stored_keys, internals.operations(converter)))
        return pairings

    def found(self, stored_keys: Iterable[str], keys: Collection[str]) -> list[Pairing]:
        """What `from_pretrained` would make of these stored keys, for a model that has these keys."""
        pairings = []
        fused: dict[str, tuple[Any, dict[str, list[str]]]] = {}
        for stored_key in internals.in_loading_order(stored_keys):
            converted, converter, pattern = self._loading.convert(self._loading.rename(stored_key))
            key = self._among(converted, keys)
            if key is None:  # it may have the name that it has in memory
                key = self._among(stored_key, keys)
                converter = None
            if key is not None and converter is not None:
                fused.setdefault(key, (converter, {}))[1].setdefault(pattern, []).append(stored_key)
            elif key is not None:
                pairings.append(Pairing((key,), (stored_key,)))

        for key, (converter, members) in fused.items():
            stored = [_list_key(members[own], INDEX in own) for own in converter.source_patterns if own in members]
            is_whole = len(stored) == len(converter.source_patterns)
            operations = internals.operations(converter)
            # A part of a fused tensor must not pass for all of it, but the scales of a quantized one are optional.
            if is_whole or "Dequantize" in type(operations[0]).__name__:
                pairings.append(Pairing(_siblings(key, converter), tuple(stored), operations))
        return pairings

    def key_for(self, stored_key: str) -> str:
        """What `from_pretrained` calls a stored key that the model has no place for."""
        return self._loading.convert(self._loading.rename(stored_key))[0]

    @cached_property
    def _loading(self) -> "_Transforms":
        return _Transforms(internals.transforms_for_loading(self._module, bare_path))

    def _among(self, key: str, keys: Collection[str]) -> str | None:
        """The files may be those of the base model alone, or those of a model with a head."""
        base = f"{self._module.base_model_prefix}."
        return next((own for own in (key, key.removeprefix(base), base + key) if own in keys), None)


class _Version4Table(Table):
    """transformers 4 only renames, by the first expression that matches."""

    def signature(self) -> tuple[str, ...]:
        return (repr(internals.renamings_of_version_4(self._module)),)

    def published(self, keys: Iterable[str]) -> list[Pairing]:
        renamings = internals.renamings_of_version_4(self._module)
        reverse = {new: re.sub(r"\(.*\)", "", old.lstrip("^")) for old, new in renamings.items()}
        return [Pairing((key,), (_by_first_match(key, reverse),)) for key in keys]

    def found(self, stored_keys: Iterable[str], keys: Collection[str]) -> list[Pairing]:
        pairs = [(self._among(self.key_for(own), keys) or self._among(own, keys), own) for own in stored_keys]
        return [Pairing((key,), (stored_key,)) for key, stored_key in pairs if key is not None]

    def key_for(self, stored_key: str) -> str:
        for old, new in _LEGACY_ENDINGS.items():
            if stored_key.endswith(old):
                stored_key = stored_key.removesuffix(old) + new
        return _by_first_match(stored_key, internals.renamings_of_version_4(self._module))


class _Transforms:
    def __init__(self, transforms: Sequence[Any]) -> None:
        self._renamings = [transform for transform in transforms if not internals.operations(transform)]
        self._converters = [transform for transform in transforms if internals.operations(transform)]

    def rename(self, key: str) -> str:
        """Every renaming that matches applies."""
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        return key

    def convert(self, key: str) -> tuple[str, Any, str]:
        """The first converter that matches applies. Returns the new key, the converter or None, and its pattern."""
        for converter in self._converters:
            new_key, pattern = converter.rename_source_key(key)
            if pattern is not None:
                return new_key, converter, pattern
        return key, None, ""


def _siblings(first: str, converter: Any) -> tuple[str, ...]:
    """A converter gives only the name of its first result."""
    patterns = converter.target_patterns
    if len(patterns) == 1:
        return (first,)
    before, found, after = first.partition(patterns[0])
    if not found:
        raise InvalidValueError(f"the results of {converter!r:.300} cannot be named; pass rules of your own")
    return tuple(before + pattern + after for pattern in patterns)


def _list_key(stored_keys: Sequence[str], is_list: bool) -> str:
    """One key for all the members of a list, with `INDEX` for the number in which they differ."""
    first = _NUMBER.split(stored_keys[0])
    if not is_list or len(first) == 1:
        return stored_keys[0]
    last = _NUMBER.split(stored_keys[-1])
    differing = [position for position, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]]
    zeros = [position for position, piece in enumerate(first) if piece == "0"]
    first[(differing or zeros or [1])[-1]] = INDEX
    return "".join(first)


def _by_first_match(key: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        new_key, count = re.subn(pattern, replacement, key)
        if count:
            return new_key
    return key
