"""Fits an optimizer to DeepSpeed's, which flattens each group: all its parameters have the same slots and one count."""

import os
from collections.abc import Mapping

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.deepspeed.universal import COMMON_FILE
from hyperpar.formats.pytorch.exports.completing import add_first_slots, add_missing_steps
from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Group, Optimizer
from hyperpar.formats.pytorch.exports.settings import (
    IMPLEMENTATION,
    MAX_SECOND_MOMENT,
    MOMENTUM_BUFFER,
    is_adam,
    is_torch_kind,
)
from hyperpar.formats.pytorch.exports.values import is_storable
from hyperpar.platform.beta_powers import BETA_NAMES
from hyperpar.platform.optimizers import FIRST_MOMENT, SECOND_MOMENT
from hyperpar.state.names import some_names

_MOMENTS = {FIRST_MOMENT, SECOND_MOMENT}
_LOADABLE_SLOTS: tuple[set[str], ...] = (set(), _MOMENTS, {*_MOMENTS, MAX_SECOND_MOMENT}, {MOMENTUM_BUFFER})
_MAX_NAME_BYTES = 255


def trained_parameters(
    contents: Contents, optimizer: Optimizer | None, module: Mapping[str, Entry], has_scheduler: bool
) -> Optimizer:
    """The optimizer as DeepSpeed takes it. Without one, it has every weight of the model, and no state.

    Raises:
        UnsupportedFormatError: If DeepSpeed cannot load it.
    """
    optimizer = optimizer or _without_state(module)
    for group in optimizer.groups:  # a state that holds only what trains lacks the frozen members of a group
        group.parameters = [name for name in group.parameters if name in module or optimizer.slots.get(name)]
    _check_parameters(optimizer, module)
    add_missing_steps(contents, optimizer)
    for group in optimizer.groups:
        _even_out(contents, optimizer, group)
        _keep_loadable_settings(contents, optimizer, group)
    if not _MOMENTS.issuperset(optimizer.slot_keys):
        only_early = ", ".join(key for key in optimizer.slot_keys if key not in _MOMENTS)
        contents.notes.append(f"DeepSpeed restores {only_early} at ZeRO stages 1 and 2, but not at stage 3")
    if optimizer.slot_keys and not is_torch_kind(optimizer.kind):
        contents.notes.append(
            f"{optimizer.name} is {optimizer.kind}, so the export keeps the source's names, and the settings that the "
            "source does not know stay as your program sets them. Pass --like with a checkpoint of that program to "
            "check the names and get its groups"
        )
    # DeepSpeed can join stored groups but not split them. A scheduler, though, needs their number to stay.
    if not optimizer.has_groups and not has_scheduler:
        optimizer.groups = [Group(group.settings, [name]) for group in optimizer.groups for name in group.parameters]
    return optimizer


def _without_state(module: Mapping[str, Entry]) -> Optimizer:
    """DeepSpeed knows a tied weight by its first name."""
    first_names: dict[str, str] = {}
    for name, entry in module.items():
        if entry.is_float:
            first_names.setdefault(entry.content.identity, name)
    return Optimizer("", "", "no optimizer", [Group({}, list(first_names.values()))], has_groups=False)


def _check_parameters(optimizer: Optimizer, module: Mapping[str, Entry]) -> None:
    if not optimizer.parameters:
        raise UnsupportedFormatError("DeepSpeed needs a model, and the checkpoint has no weights; select more of it")
    lacking = [name for name in optimizer.parameters if name not in module or module[name].tensor is None]
    if lacking:
        raise UnsupportedFormatError(
            f"{optimizer.name} trains {some_names(lacking)}, but the checkpoint has no such weights; export it "
            "together with its model"
        )
    for name in optimizer.parameters:
        is_folder_name = name not in ("", ".", "..", COMMON_FILE) and name.isprintable() and "/" not in name
        if not is_folder_name or len(os.fsencode(name)) > _MAX_NAME_BYTES:
            raise UnsupportedFormatError(
                f"DeepSpeed has a folder for each parameter, and none can be called {name!r:.80}; rename it with a rule"
            )


def _even_out(contents: Contents, optimizer: Optimizer, group: Group) -> None:
    keys = list({key: None for name in group.parameters for key in optimizer.slots.get(name, ())})
    updated = [name for name in group.parameters if optimizer.slots.get(name)]
    for name in updated:
        _check_slots(contents, optimizer, name, keys)
    counts = {optimizer.steps.get(name, 0) for name in updated if _is_from_source(optimizer, name)}
    add_first_slots(contents, optimizer, group.parameters, keys)
    for name in group.parameters:
        optimizer.steps.pop(name, None)
    if not is_adam(keys):  # DeepSpeed takes a count without Adam's moments for damage
        return
    optimizer.steps |= dict.fromkeys(group.parameters, max(counts, default=0))
    if len(counts) > 1:
        contents.notes.append(
            f"DeepSpeed has one count for a parameter group, so the counts from {min(counts)} to {max(counts)} in that "
            f"of {updated[0]} all become {max(counts)}"
        )


def _is_from_source(optimizer: Optimizer, name: str) -> bool:
    return any(entry.source is not None for entry in optimizer.slots[name].values())


def _check_slots(contents: Contents, optimizer: Optimizer, name: str, keys: list[str]) -> None:
    weights = contents.entries[optimizer.model_prefix + name].tensor
    slots = optimizer.slots[name]
    shapes = {entry.tensor and entry.tensor.shape for entry in slots.values()}
    if set(slots) not in _LOADABLE_SLOTS or set(slots) != set(keys) or shapes != {weights and weights.shape}:
        raise UnsupportedFormatError(
            f"a universal checkpoint holds the state of Adam, AdamW or SGD, in the shape of each parameter, but "
            f"{optimizer.name} has {', '.join(slots)} for {name}; leave it out with --ignore to start it anew"
        )


def _keep_loadable_settings(contents: Contents, optimizer: Optimizer, group: Group) -> None:
    """DeepSpeed sets those that are stored, and leaves the rest as the program made them."""
    has_both_betas = all(name in group.settings for name in BETA_NAMES)
    kept = {}
    for key, value in group.settings.items():
        if key in IMPLEMENTATION or key == "param_names":
            continue
        if is_storable(Entry((), value)) and (has_both_betas or key not in BETA_NAMES):
            kept[key] = value
        else:
            contents.notes.append(f"the setting {key} of {optimizer.name} stays as your program sets it")
    group.settings = kept
