"""Gives the source's slots the optimizers and parameter groups of the checkpoint that the export is to be like."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hyperpar.errors import MismatchError
from hyperpar.formats.pytorch.exports.completing import add_first_slots, slots_of_group
from hyperpar.formats.pytorch.exports.contents import Contents, Group, Optimizer, Stored
from hyperpar.formats.pytorch.exports.settings import IMPLEMENTATION, first_slots, is_adam, is_torch_kind
from hyperpar.platform.optimizers import FIRST_MOMENT
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.comparing import differences

_DECAY = "weight_decay"


class _Trained(NamedTuple):
    """One parameter of one of the source's optimizers."""

    optimizer: Optimizer
    group: Group
    name: str


def with_models_of(source: Contents, like: Contents) -> Contents:
    """DCP does not say which of two like models an optimizer trains, but the source's of the same key may."""
    model_prefixes = {own.prefix: own.model_prefix for own in source.optimizers}
    optimizers = [
        replace(own, model_prefix=model_prefixes[own.prefix])
        if model_prefixes.get(own.prefix) in like.other_models(own)
        else own
        for own in like.optimizers
    ]
    prefixes = list(dict.fromkeys(own.model_prefix for own in optimizers))
    return replace(like, optimizers=optimizers, model_prefixes=prefixes or like.model_prefixes)


def optimizers_like(source: Contents, like: Contents, result: Contents, models: Mapping[str, str]) -> list[Optimizer]:
    """Pairs the optimizers up by the weights that they train.

    Args:
        source: The source.
        like: The other checkpoint.
        result: The source's other leaves, under their new names.
        models: For each model's prefix in the other checkpoint, that in the source.
    """
    if not like.optimizers:
        new_prefixes = {old: new for new, old in models.items()}
        return [
            replace(own, model_prefix=new_prefixes.get(own.model_prefix, own.model_prefix)) for own in source.optimizers
        ]
    result.notes += [note for contents in (source, like) for note in _guessed_models(contents, source)]
    trained: dict[str, list[_Trained]] = {}
    for optimizer in source.optimizers:
        for group in optimizer.groups:
            for name in group.parameters:
                identity = _identity(source, optimizer.model_prefix, name)
                trained.setdefault(identity, []).append(_Trained(optimizer, group, name))
    return [_optimizer_like(wanted, trained, result) for wanted in like.optimizers]


def _guessed_models(contents: Contents, source: Contents) -> list[str]:
    """Optimizers that have the same keys on both sides are paired whatever their models are."""
    shared = set() if contents is source else {(own.prefix, own.model_prefix) for own in source.optimizers}
    unpaired = [own for own in contents.optimizers if (own.prefix, own.model_prefix) not in shared]
    return [note for own in unpaired for note in contents.notes_on_model(own)]


def _identity(contents: Contents, model_prefix: str, name: str) -> str:
    """The two checkpoints may know a tied weight by different names."""
    entry = contents.entries.get(model_prefix + name)
    return entry.content.identity if entry is not None and isinstance(entry.content, Stored) else name


def _optimizer_like(wanted: Optimizer, trained: Mapping[str, Sequence[_Trained]], result: Contents) -> Optimizer:
    candidates = {name: trained.get(_identity(result, wanted.model_prefix, name), ()) for name in wanted.parameters}
    pairs = {name: _only_one(found, wanted) for name, found in candidates.items() if found}
    optimizer = replace(wanted, groups=[], slots={}, steps={}, masters={}, absorbed=[], has_groups=True)
    for name, (own, _, own_name) in pairs.items():
        optimizer.slots[name] = own.slots.get(own_name, {})
        if own_name in own.steps:
            optimizer.steps[name] = own.steps[own_name]
        if own_name in own.masters:
            optimizer.masters[name] = own.masters[own_name]
    for own in {id(pair.optimizer): pair.optimizer for pair in pairs.values()}.values():
        optimizer.absorbed += own.absorbed
        if is_torch_kind(own.kind) or is_adam(own.slot_keys):
            optimizer.step_form = optimizer.step_form or own.step_form

    # Optax records one decay, also for the parameters that its mask spares.
    is_masked = any(group.settings.get(_DECAY) for group in wanted.groups) and all(
        pair.optimizer.kind.startswith("optax.") for pair in pairs.values()
    )
    for group in wanted.groups:
        own_groups = [pairs[name].group for name in group.parameters if name in pairs]
        own_groups = list({id(own): own for own in own_groups}.values())
        if is_masked and not group.settings.get(_DECAY):
            own_groups = [replace(own, settings=own.settings | {_DECAY: 0.0}) for own in own_groups]
        settings = _settings(group, own_groups, wanted.name, result.notes)
        optimizer.groups.append(Group(settings, group.parameters, own_groups[0].schedule if own_groups else {}))
        _check_slots(wanted, group, pairs)
        add_first_slots(result, optimizer, group.parameters, slots_of_group(wanted, group.parameters, group.settings))
    fresh = [name for name in wanted.parameters if name not in pairs]
    if fresh:
        result.notes.append(f"the source has no optimizer for these, so {wanted.name} starts anew: {some_names(fresh)}")
    return optimizer


def _only_one(found: Sequence[_Trained], wanted: Optimizer) -> _Trained:
    same_key = [own for own in found if own.optimizer.prefix == wanted.prefix]
    if len(found) > 1 and not same_key:
        names = [own.optimizer.name for own in found]
        raise MismatchError(
            f"{wanted.name} could be any of {some_names(names)} in the source, which all train {found[0].name}; give "
            "the right one that key with a Rename rule"
        )
    return (same_key or found)[0]


def _check_slots(wanted: Optimizer, group: Group, pairs: Mapping[str, _Trained]) -> None:
    """An optimizer that has not taken a step shows its kind only by its settings."""
    for name in filter(pairs.__contains__, group.parameters):
        own, own_group, own_name = pairs[name]
        slots = own.slots.get(own_name)
        if not slots:
            continue
        keys = list(wanted.slots.get(name) or first_slots(group.settings))
        has_same_settings = group.settings.keys() - IMPLEMENTATION.keys() <= own_group.settings.keys()
        has_betas = group.settings.get("beta1") is not None
        is_other_kind = not keys and not has_same_settings and has_betas != (FIRST_MOMENT in slots)
        if is_other_kind or not slots.keys() >= set(keys):
            raise MismatchError(
                f"{wanted.name} needs {', '.join(keys) or 'other slots'} for {name}, and the source has "
                f"{', '.join(slots)}; pass --like with the same kind of optimizer, or leave the source's out with "
                "--ignore to start it anew"
            )


def _settings(wanted: Group, own_groups: Sequence[Group], optimizer_name: str, notes: list[str]) -> dict[str, Any]:
    """The source's, where it knows them. The choice of a kernel is always the program's."""
    known = {}
    for key, value in wanted.settings.items():
        values = [group.settings[key] for group in own_groups if key in group.settings]
        is_known = len(values) == len(own_groups) and len({repr(own) for own in values}) == 1
        if is_known and key not in IMPLEMENTATION:
            known[key] = _in_form_of(value, values[0])

    taken = [key for key in wanted.settings if key not in known and key not in (*IMPLEMENTATION, "param_names")]
    if taken and wanted.parameters:
        shown = ", ".join(f"{key}={wanted.settings[key]!s:.20}" for key in taken)
        notes.append(f"{optimizer_name} has these settings from --like, since the source has no one value: {shown}")
    changed = [key for key in differences(known, wanted.settings) if key != "lr"]
    if changed:
        shown = ", ".join(f"{key}={known[key]!s:.20}" for key in changed)
        notes.append(f"{optimizer_name} has these settings from the source, though --like has others: {shown}")
    return wanted.settings | known


def _in_form_of(wanted: Any, value: Any) -> Any:
    """A rate may be a tensor on one side only, and DCP does not load the one into the other."""
    if isinstance(wanted, np.ndarray) and isinstance(value, int | float):
        return np.full_like(wanted, value)
    is_one_number = isinstance(value, np.ndarray) and value.size == 1
    return value.item() if is_one_number and not isinstance(wanted, np.ndarray) else value
