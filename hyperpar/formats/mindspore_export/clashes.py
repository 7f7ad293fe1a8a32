"""Keeps apart the entries that MindSpore calls by one name, as with two nets, or two optimizers' counters.

Such a name gets `@` and its owner's key at the end. A prefix would not do: where `load_param_into_net` misses a name,
it takes the first that ends with it, and would so give one net the other's weights.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from hyperpar.formats.mindspore_export.entries import Contents, Entry, Role, Stored
from hyperpar.formats.saved_optimizers import names_a_copy
from hyperpar.state.names import some_names

MARK = "@"
USUAL_MODEL_KEYS = ("model", "net", "network", "params")
_TOP = "state"


def without_clashes(contents: Contents, reserved: Collection[str] = ()) -> Contents:
    """Gives each entry a name of its own, which is not reserved. Equal numbers under one name become one entry."""
    notes = list(contents.notes)
    entries = _models_apart(contents, notes)
    groups = _by_name(entries)
    taken = {*groups, *reserved}
    resolved: list[Entry] = []
    for name, group in groups.items():
        keeper = None if name in reserved else _keeper(group)
        for entry in group:
            new_name = name if entry is keeper else _unused(_marked(name, entry.owner), taken)
            taken.add(new_name)
            resolved.append(replace(entry, name=new_name))
    marked = [entry.name for entry in resolved if entry.name not in groups]
    if marked:
        notes.append(
            f"MindSpore would take one name for several things, so these have their keys after an {MARK}, and "
            f"load_param_into_net will not find them: {some_names(marked, 8)}. Take off the "
            "ending of those that you load, or export each optimizer to a file of its own, with --ignore for the other"
        )
    return replace(contents, entries=resolved, notes=notes)


def _models_apart(contents: Contents, notes: list[str]) -> list[Entry]:
    """A model is marked as a whole, with its optimizers, so that it can never load in part."""
    weights = [entry for entry in contents.entries if entry.role is Role.WEIGHT]
    model_of = {name: entry.owner for entry in weights for name in entry.sources}
    models_by_optimizer = {
        owner: {model_of[name] for name in facts.settings if name in model_of}
        for owner, facts in contents.optimizers.items()
    }
    trained = {model for models in models_by_optimizer.values() for model in models}
    clashing = {entry.owner for group in _by_name(weights).values() if len(group) > 1 for entry in group}
    # Of two models with the same paths, only the keys say which is the one that a program would load.
    originals = {model for model in clashing if not names_a_copy(model)}
    main = _only(originals) or _only(originals.intersection(USUAL_MODEL_KEYS))
    if not clashing & trained <= set(main):
        main = []
    models = clashing - set(main)
    if not models:
        return contents.entries

    owners = models | {owner for owner, own_models in models_by_optimizer.items() if own_models & models}
    endings = ", ".join(_marked("", owner) for owner in sorted(owners))
    effect = f"would give them the weights of {main[0]}" if main else "will not find them"
    notes.append(
        f"{', '.join(sorted(clashing))} have Parameters of the same names, so some names end in {endings}. As they "
        f"are, load_param_into_net {effect}. Take off the ending of those that you load, or export each net to a file "
        "of its own, with --ignore for the others"
    )
    return [
        replace(entry, name=_marked(entry.name, entry.owner)) if entry.owner in owners and _is_held(entry) else entry
        for entry in contents.entries
    ]


def _is_held(entry: Entry) -> bool:
    """The state's loose values have no owner, and neither has a model that is the whole state."""
    return bool(entry.owner) or entry.role is not Role.OTHER


def _only(names: Collection[str]) -> list[str]:
    return list(names) if len(names) == 1 else []


def _by_name(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, dict[Hashable, Entry]] = {}
    for entry in entries:
        group = groups.setdefault(entry.name, {})
        first = group.setdefault(_identity(entry), entry)
        if first is not entry:
            group[_identity(entry)] = replace(first, sources=first.sources + entry.sources)
    return {name: list(group.values()) for name, group in groups.items()}


def _identity(entry: Entry) -> Hashable:
    if isinstance(entry.data, Stored):
        return id(entry.data.reader), entry.data.name
    return entry.tensor, np.asarray(entry.data).tobytes()


def _keeper(group: Sequence[Entry]) -> Entry | None:
    """What `load_param_into_net` looks for goes before a loose value."""
    parameters = [entry for entry in group if entry.role is not Role.OTHER]
    candidates = parameters or group
    return candidates[0] if len(candidates) == 1 else None


def _marked(name: str, owner: str) -> str:
    return f"{name}{MARK}{owner or _TOP}"


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += MARK
    return name
