"""Pairs a state's Parameters with stored tensors by `Parameter.name`, as MindSpore's `load_param_into_net` does.

hyperpar names a Parameter by its attribute path. The two differ after `CellList.append`, `Parameter(name=...)` or
`auto_prefix=False`. MindSpore's saves go by name, but a saved `state_dict` and hyperpar's exports go by path, and a
file does not say which it is. So both ways are tried on the state as a whole, and one is chosen.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from hyperpar.formats.mindspore.optimizers import is_number_of_optimizer
from hyperpar.formats.mindspore.slots import find_slots_of_run
from hyperpar.metadata import Metadata
from hyperpar.platform.registry import unwrap_name
from hyperpar.rules import Rules
from hyperpar.rules.mapping import map_leaves, targets_by_state_name
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import match_unwrapped, some_names


class Pairing(NamedTuple):
    stored: Mapping[str, str]
    """For each Parameter that has been found, by its name in the state, the stored name."""
    moved: Mapping[str, str]
    """For each name that the load will ask for and that stands for another, that stored name."""
    hidden: Collection[str]
    """The stored names that are a Parameter's path only by chance."""
    notes: Sequence[str]


class _Parameter(NamedTuple):
    native_name: str
    asked: dict[str, str]
    """For each of its names in the state, the one that the load asks the checkpoint for. A tied one has several."""


_Found = dict[int, str]
"""Stored names, by the Parameter's position in the state."""


def by_native_name(metadata: Metadata) -> dict[str, str]:
    """Each stored tensor's name, by the name that it has in MindSpore's file."""
    return {metadata.native_names.get(name, name): name for name in metadata.tensors}


def pair_parameters(leaves: Leaves, metadata: Metadata, rules: Rules) -> Pairing:
    parameters, taken = _parameters(leaves, rules)
    if not parameters:
        return Pairing({}, {}, (), ())
    available = _available(metadata, taken)
    shared = _with_shared_names(parameters)
    names = [[] if key in shared else [own.native_name] for key, own in enumerate(parameters)]
    paths = _paths_in_model(parameters, leaves)

    as_asked = _find([list(own.asked.values()) for own in parameters], {name: name for name in metadata.tensors})
    by_path = max(as_asked, _find(paths, available), key=len)
    # A name that has a wrapper's prefix was made from a path, so only exact names count here.
    by_name = {key: available[own[0]] for key, own in enumerate(names) if own and own[0] in available}
    notes: list[str] = []
    if not by_name and not by_path:
        by_name, notes = _find_under_prefix((paths, names), available)

    goes_by_path = _goes_by_path(by_path, by_name, metadata)
    found = _completed(by_path, by_name, shared, metadata, goes_by_path)
    contested = [parameters[key].native_name for key in by_name if by_path.get(key, by_name[key]) != by_name[key]]
    if contested and len(by_path) == len(by_name):
        notes.append(
            f"the stored names fit both the Parameters' names and their attribute paths, which disagree for "
            f"{some_names(contested)}. They were matched by {'attribute path' if goes_by_path else 'Parameter.name'}"
        )

    stored: dict[str, str] = {}
    moved: dict[str, str] = {}
    for key, name in found.items():
        stored |= dict.fromkeys(parameters[key].asked, name)
        if name != as_asked.get(key):
            moved |= dict.fromkeys(parameters[key].asked.values(), name)
    return Pairing(stored, moved, {name for key, name in as_asked.items() if found.get(key) != name}, notes)


def _available(metadata: Metadata, taken: Collection[str]) -> dict[str, str]:
    """The stored tensors that could be the model's, by their names in the file."""
    stored = by_native_name(metadata)
    of_optimizer = {name for own in find_slots_of_run(stored).values() for name in own.values()}
    if of_optimizer:
        of_optimizer.update(filter(is_number_of_optimizer, stored))
    return {native: name for native, name in stored.items() if name not in taken and native not in of_optimizer}


def _completed(
    by_path: _Found, by_name: _Found, shared: Collection[int], metadata: Metadata, goes_by_path: bool
) -> _Found:
    """What the chosen way has found, and the few tensors that only the other way can find."""
    if goes_by_path:
        # What is stored beside the model, such as a loss scale, has no path to go by.
        spare = metadata.optional - set(by_path.values())
        return {key: name for key, name in by_name.items() if name in spare} | by_path

    # Where two Parameters have one name, a training Cell renames those that are not trained to their paths in it.
    def was_renamed(name: str) -> bool:
        native_name = metadata.native_names.get(name, name)
        return unwrap_name(native_name) != native_name

    claimed = set(by_name.values())
    unclaimed = {key: name for key, name in by_path.items() if name not in claimed}
    return {key: name for key, name in unclaimed.items() if key in shared or was_renamed(name)} | by_name


def _parameters(leaves: Leaves, rules: Rules) -> tuple[list[_Parameter], set[str]]:
    """The state's Parameters, and the stored names that are spoken for.

    A rule that only takes the model's key off leaves the matching open. Any other says where a Parameter is stored.
    """
    targets = targets_by_state_name(map_leaves(leaves, rules).leaves) if rules else None
    parameters: dict[Hashable, _Parameter] = {}
    taken: set[str] = set()
    for name, view in leaves.tensors.items():
        asked = [name] if targets is None else [target.leaf.name for target in targets.get(name, ())]
        is_open = len(asked) == 1 and f".{name}".endswith(f".{asked[0]}")
        if view.native_name and is_open:
            parameter = parameters.setdefault(view.identity or name, _Parameter(view.native_name, {}))
            parameter.asked[name] = asked[0]
        else:
            taken.update(asked)
    return list(parameters.values()), taken


def _paths_in_model(parameters: Sequence[_Parameter], leaves: Leaves) -> list[list[str]]:
    """Each Parameter's paths, without the key under which a dict holds the state's only model."""
    keys = {name.partition(".")[0] for parameter in parameters for name in parameter.asked}
    is_in_dict = [container.type_name for container in leaves.containers.get("", ())] == [None]
    prefix = f"{keys.pop()}." if is_in_dict and len(keys) == 1 else ""
    return [[name.removeprefix(prefix) for name in parameter.asked] for parameter in parameters]


def _find(wanted: Sequence[Sequence[str]], available: Mapping[str, str]) -> _Found:
    """Takes the names that each Parameter might have, and the stored name behind each that there is."""
    spellings = _spellings([name for names in wanted for name in names], available)
    found: _Found = {}
    for key, names in enumerate(wanted):
        for name in names:
            if name in spellings:
                found.setdefault(key, available[spellings[name]])
    return found


def _find_under_prefix(
    ways: Iterable[Sequence[Sequence[str]]], available: Mapping[str, str]
) -> tuple[_Found, list[str]]:
    """A Cell that adopts the model puts its own prefix before the names, and `load_param_into_net` allows for that."""
    for wanted in ways:
        prefix = _common_prefix([names[0] for names in wanted if names], available)
        if prefix is not None:
            found = _find([[prefix + name for name in names] for names in wanted], available)
            return found, [f"no Parameter is stored under its own name, so they were found under {prefix!r}"]
    return {}, []


def _with_shared_names(parameters: Sequence[_Parameter]) -> set[int]:
    """The positions of the Parameters whose name does not tell them from another."""
    counts = Counter(parameter.native_name for parameter in parameters)
    return {key for key, parameter in enumerate(parameters) if counts[parameter.native_name] > 1}


def _spellings(wanted: Sequence[str], available: Collection[str]) -> dict[str, str]:
    exact = {name: name for name in wanted if name in available}
    if len(exact) == len(wanted):
        return exact
    absent = [name for name in wanted if name not in exact]
    return exact | match_unwrapped(absent, [name for name in available if name not in exact], exact)


def _common_prefix(names: Sequence[str], available: Collection[str]) -> str | None:
    """What a program's own loss Cell has put before all the names, if there is only one such prefix."""
    endings = [stored.removesuffix(names[0]) for stored in available if names and stored.endswith(f".{names[0]}")]
    prefixes = [prefix for prefix in endings if all(prefix + name in available for name in names)]
    shortest = min(prefixes, key=len, default="")
    # The slots of a program's own optimizer have that prefix too, after their own.
    is_only_one = bool(prefixes) and all(f".{prefix}".endswith(f".{shortest}") for prefix in prefixes)
    return shortest if is_only_one else None


def _goes_by_path(by_path: _Found, by_name: _Found, metadata: Metadata) -> bool:
    if len(by_path) != len(by_name) or by_path == by_name:
        return len(by_path) >= len(by_name)
    # Only MindSpore writes a training run, or a safetensors file, and that is sorted.
    if metadata.step is not None or metadata.format == "hf":
        return False
    # Whoever wrote a `.ckpt` went through the Parameters in order.
    positions = {name: position for position, name in enumerate(metadata.tensors)}

    def is_in_order(found: _Found) -> bool:
        order = [positions[name] for name in found.values()]
        return order == sorted(order)

    return is_in_order(by_path) and not is_in_order(by_name)
