"""Gives the source's leaves the keys and the containers of the checkpoint that the export is to be like."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Stored
from hyperpar.formats.pytorch.exports.like_optimizers import optimizers_like, with_models_of
from hyperpar.formats.pytorch.exports.like_schedulers import continued_count, rate_warnings
from hyperpar.formats.pytorch.exports.like_ties import tied_name
from hyperpar.formats.pytorch.exports.state_dict_optimizers import GROUPS
from hyperpar.formats.reader import read_tensor
from hyperpar.metadata import enclosing_names
from hyperpar.state.names import endings_by_prefix, some_names

_SHOWN_NAMES = 10


def made_like(source: Contents, like: Contents) -> Contents:
    """The source's data in the other checkpoint's structure.

    Raises:
        MismatchError: If the source lacks a weight of the other checkpoint, or has it in another shape, or if
            that checkpoint's optimizer does not name its parameters.
    """
    location = like.reader.metadata.location
    has_unnamed_groups = not like.optimizers and any(GROUPS in name.split(".") for name in like.entries)
    if source.optimizers and has_unnamed_groups:
        raise MismatchError(
            f"{location} numbers its parameters, as optimizer.state_dict() does, so they cannot be paired with the "
            "source's; save that checkpoint with get_state_dict, or pass the optimizer itself to hyperpar.save"
        )
    like = with_models_of(source, like)
    models = {prefix: _paired_model(source, like, prefix) for prefix in like.model_prefixes}
    result = replace(source, entries=_moved_entries(source, like, models), model_prefixes=like.model_prefixes)
    like_places = _places(like.entries)
    extra = [name for name in result.entries if name not in like_places and not _lies_in(name, like.entries)]
    filled = _fill(result, like)
    result.optimizers = optimizers_like(source, like, result, models)

    if filled:
        result.notes.append(f"the source lacks these, so they are from {location}: {some_names(filled, _SHOWN_NAMES)}")
    result.notes += rate_warnings(source, like, filled)
    if extra:
        result.notes.append(f"{location} lacks these, so its program will not load them: {some_names(extra)}")
    return result


def _paired_model(source: Contents, like: Contents, like_prefix: str) -> str:
    """The prefix under which the source has most of a model's tensors."""
    wanted = {name.removeprefix(like_prefix): like.entries[name].tensor for name in like.model_names(like_prefix)}
    found = endings_by_prefix((name for name, entry in source.entries.items() if entry.tensor), wanted)

    def has_same_shape(prefix: str, name: str) -> bool:
        own = source.entries[prefix + name].tensor
        other = wanted[name]
        return own is not None and other is not None and own.shape == other.shape

    def fit(prefix: str) -> tuple[int, int, bool, bool]:
        same_shapes = sum(has_same_shape(prefix, name) for name in found[prefix])
        return len(found[prefix]), same_shapes, prefix == like_prefix, prefix in source.model_prefixes

    fits = {prefix: fit(prefix) for prefix in found}
    best = [prefix for prefix in fits if fits[prefix] == max(fits.values())]
    if len(best) > 1:
        raise MismatchError(
            f"{like_prefix}* of {like.reader.metadata.location} could be any of {some_names([f'{p}*' for p in best])} "
            "in the source; give the right one that key with a Rename rule"
        )
    return best[0] if best else source.model_prefixes[0]


def _moved_entries(source: Contents, like: Contents, models: Mapping[str, str]) -> dict[str, Entry]:
    """What finds its new name taken is left out."""
    moved: dict[str, Entry] = {}
    others = dict(source.entries)
    for new_prefix, old_prefix in models.items():
        for name in source.model_names(old_prefix):
            moved[new_prefix + name.removeprefix(old_prefix)] = source.entries[name].moved(old_prefix, new_prefix)
            others.pop(name, None)

    old_schedulers = source.scheduler_prefixes()
    new_schedulers = like.scheduler_prefixes()
    pairs_schedulers = len(old_schedulers) == len(new_schedulers) == 1
    old_outer = _outer_prefix(source)
    new_outer = _outer_prefix(like)
    like_places = _places(like.entries)
    for name, entry in others.items():
        beside_model = new_outer + name.removeprefix(old_outer)
        if pairs_schedulers and name.startswith(old_schedulers[0]):
            old_prefix, new_prefix = old_schedulers[0], new_schedulers[0]
        elif name.startswith(old_outer) and name not in like_places and beside_model in like_places:
            old_prefix, new_prefix = old_outer, new_outer
        else:
            old_prefix = new_prefix = ""
        moved.setdefault(new_prefix + name.removeprefix(old_prefix), entry.moved(old_prefix, new_prefix))
    return moved


def _outer_prefix(contents: Contents) -> str:
    """What lies around both the model and the rest, as the key of a `Stateful` wrapper does."""
    first_key, dot, within = contents.model_prefixes[0].partition(".")
    return first_key + dot if within else ""


def _places(entries: Mapping[str, Entry]) -> set[str]:
    return {outer for name in entries for outer in enclosing_names(name)}


def _lies_in(name: str, entries: Mapping[str, Entry]) -> bool:
    """DCP takes apart a value that hyperpar stores whole."""
    return any(outer in entries for outer in enclosing_names(name))


def _fill(result: Contents, like: Contents) -> list[str]:
    """Gives each leaf of the other checkpoint a counterpart, and returns those that had to be taken from there."""
    of_models = {name for prefix in like.model_prefixes for name in like.model_names(prefix)}
    places = _places(result.entries)
    filled = []
    problems = []
    for name, wanted in like.entries.items():
        found = result.entries.get(name)
        has_floats = wanted.is_float and wanted.tensor is not None and (bool(wanted.tensor.shape) or name in of_models)
        if found is None and has_floats:
            found = _tied_entry(result, like, name)
        fitted = None if found is None else _fitted(found, wanted, result)
        if fitted is not None:
            result.entries[name] = fitted
        elif has_floats or (name in of_models and found is not None):
            problems.append(f"{name}: expected {wanted.tensor}, found {(found and found.tensor) or 'no tensor'}")
        elif found is not None or not (name in places or _lies_in(name, result.entries)):
            content = wanted.content if name in of_models else _continued(name, like, result.step)
            result.entries[name] = replace(wanted, content=content, source=None)
            filled.append(name)
    if problems:
        raise MismatchError(
            f"{result.reader.metadata.location} does not fit {like.reader.metadata.location}; pass rules that give its "
            "parameters these names and shapes. If your program does without one, as it may for a constant buffer, "
            f"pass as --like a copy that you converted with --ignore for it:{bullet_list(problems)}"
        )
    return filled


def _tied_entry(result: Contents, like: Contents, name: str) -> Entry | None:
    """Other frameworks store a tied weight under one name only."""
    other = tied_name(like, name, [own for own, entry in result.entries.items() if entry.source is not None])
    if other is None:
        return None
    result.notes.append(f"{name} is {other} again, as it is in {like.reader.metadata.location}")
    return replace(result.entries[other], source=None)


def _fitted(found: Entry, wanted: Entry, result: Contents) -> Entry | None:
    """The source's leaf in the place and the form of the other one; None if it cannot take that form."""
    placed = replace(found, path=wanted.path, is_numpy=wanted.is_numpy)
    if found.tensor is None and wanted.tensor is None:
        return placed
    if found.tensor is not None and wanted.tensor is not None:
        return placed if found.tensor.shape == wanted.tensor.shape else None

    is_scalar = isinstance(found.content, Stored) and not found.content.tensor.shape
    number = read_tensor(found.content.reader, found.content.name).item() if is_scalar else found.content
    takes_number = wanted.tensor is None or not wanted.tensor.shape
    if type(number) not in (bool, int, float) or not takes_number or found.source is None:
        return None
    result.absorbed.append(found.source)
    return replace(placed, content=_in_form_of(wanted, number), source=None)


def _continued(name: str, like: Contents, step: int | None) -> Any:
    wanted = like.entries[name]
    is_count = type(wanted.content) is int if wanted.tensor is None else not wanted.tensor.shape
    count = continued_count(name, like.entries, step) if is_count and step is not None else None
    return wanted.content if count is None else _in_form_of(wanted, count)


def _in_form_of(wanted: Entry, number: float) -> Any:
    return number if wanted.tensor is None else np.array(number).astype(dtypes.numpy_dtype(wanted.tensor.dtype))
