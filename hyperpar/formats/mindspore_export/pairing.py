"""Finds the source's tensor for each weight of the checkpoint that an export is to be like."""

from collections.abc import Iterator, Mapping, Sequence

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.mindspore_export.clashes import MARK, USUAL_MODEL_KEYS
from hyperpar.formats.mindspore_export.contents import has_native_names
from hyperpar.formats.mindspore_export.entries import Contents, Entry, Role
from hyperpar.formats.saved_optimizers import names_a_copy
from hyperpar.metadata import Metadata
from hyperpar.platform.registry import unwrap_name
from hyperpar.state.names import some_names

_Found = dict[str, str]
"""The source's names, by the names in the export."""


def pair_weights(
    source: Contents, metadata: Metadata, like: Contents, like_metadata: Metadata, notes: list[str]
) -> _Found:
    """Pairs every weight.

    Raises:
        MismatchError: If the source lacks one, has it in another shape, or has several models that fit equally well.
    """
    candidates = [own for own in source.entries if own.role in (Role.WEIGHT, Role.OTHER)]
    available = {name: own for own in candidates for name in own.sources if name in metadata.tensors}
    trained = _trained(source)
    trained_in_like = _trained(like)
    models: dict[str, list[Entry]] = {}
    for entry in like.entries:
        if entry.role is Role.WEIGHT:
            models.setdefault(entry.owner, []).append(entry)

    found: _Found = {}
    for owner, weights in models.items():
        unclaimed = _unclaimed(available, found)
        ways = _ways(weights, unclaimed, has_native_names(metadata), bool(like_metadata.containers))
        is_trained = not trained_in_like or any(trained_in_like.intersection(entry.sources) for entry in weights)
        pairings = [_under_best_prefix(wanted, offered, owner, is_trained, trained) for wanted, offered in ways]
        fullest = max(pairings, key=len)
        found |= fullest

    weights = [entry for own in models.values() for entry in own]
    is_in_order = not like_metadata.location.endswith(".safetensors")  # those are sorted by dtype and name
    has_only_paths = metadata.tensor_platform == "mindspore" and not has_native_names(metadata)
    guessed = _by_order(found, source, metadata, like) if has_only_paths and is_in_order else {}
    if guessed:
        shown = some_names([f"{name} as {new_name}" for new_name, name in guessed.items()], 8)
        notes.append(f"these have other names in --like, and were paired by their order and shapes: {shown}")
    found |= guessed
    _check(weights, found, metadata, list(_unclaimed(available, found)), like_metadata.location)
    return found


def _trained(contents: Contents) -> set[str]:
    return {name for entry in contents.entries if entry.role is Role.SLOT for name in entry.parameters}


def _unclaimed(available: Mapping[str, Entry], found: _Found) -> dict[str, Entry]:
    claimed = set(found.values())
    return {name: entry for name, entry in available.items() if name not in claimed}


def _ways(
    weights: Sequence[Entry], available: Mapping[str, Entry], knows_names: bool, knows_paths: bool
) -> Iterator[tuple[Mapping[str, str], Mapping[str, str]]]:
    """Pairs of what is looked for, with its name in the export, and what there is, with its name in the source."""
    by_name = {unwrap_name(entry.name.partition(MARK)[0]): entry.name for entry in weights}
    paths = {unwrap_name(name): name for name in available}
    if knows_names:
        yield by_name, {unwrap_name(f"{own.owner}.{own.name}".lstrip(".")): name for name, own in available.items()}
    if knows_paths:
        yield {path.removeprefix(f"{own.owner}."): own.name for own in weights for path in own.sources}, paths
    yield by_name, paths


def _under_best_prefix(
    wanted: Mapping[str, str], offered: Mapping[str, str], owner: str, is_trained: bool, trained: set[str]
) -> _Found:
    """Finds the source's model that has most of the names. A model and its running average have the same."""
    by_prefix: dict[str, _Found] = {}
    for spelling, name in offered.items():
        rest = spelling
        while rest:
            if rest in wanted:
                by_prefix.setdefault(spelling.removesuffix(rest), {}).setdefault(wanted[rest], name)
            rest = rest.partition(".")[2]

    def preference(prefix: str) -> tuple[int, bool, bool, bool, bool]:
        found = by_prefix[prefix]
        key = prefix.removesuffix(".").rpartition(".")[2]
        has_same_key = bool(owner) and key == owner
        agrees_on_copy = names_a_copy(prefix) == names_a_copy(owner)
        agrees_on_training = any(name in trained for name in found.values()) == is_trained
        return len(found), has_same_key, agrees_on_copy, agrees_on_training, key in USUAL_MODEL_KEYS

    best = max(map(preference, by_prefix), default=None)
    prefixes = [prefix for prefix in by_prefix if preference(prefix) == best]
    if len(prefixes) > 1 and len(by_prefix[prefixes[0]]) == len(set(wanted.values())):
        keys = [prefix.removesuffix(".") for prefix in prefixes]
        raise MismatchError(
            f"expected one model in the source with the names of --like, found {some_names(keys)}; leave out the "
            "others and their optimizers with --ignore, or give each the key that it has in --like with a rule"
        )
    return by_prefix[prefixes[0]] if prefixes else {}


def _by_order(found: _Found, source: Contents, metadata: Metadata, like: Contents) -> _Found:
    """Format 1 has only paths, and MindSpore's file only names, but both keep the program's order.

    Returns:
        The pairs that are new. There are none unless the order agrees with every shape, and every pair that is known.
    """
    knows_both_optimizers = bool(source.optimizers and like.optimizers)
    own = _in_order(source, knows_both_optimizers)
    holders = dict.fromkeys(metadata.ties.get(entry.sources[0], entry.sources[0]) for entry in own)
    wanted = _in_order(like, knows_both_optimizers)
    if len(holders) != len(wanted):
        return {}
    for weight, holder in zip(wanted, holders, strict=True):
        known = found.get(weight.name, holder)
        if metadata.tensors[holder].shape != weight.tensor.shape or metadata.ties.get(known, known) != holder:
            return {}
    return {weight.name: holder for weight, holder in zip(wanted, holders, strict=True) if weight.name not in found}


def _in_order(contents: Contents, trained_first: bool) -> list[Entry]:
    """A training Cell lists the optimizer's weights first, in the optimizer's order, and then the rest of the model."""
    weights = [entry for entry in contents.entries if entry.role is Role.WEIGHT]
    trained = dict.fromkeys(entry.parameters[0] for entry in contents.entries if entry.role is Role.SLOT)
    positions = {name: position for position, name in enumerate(trained if trained_first else ())}
    return sorted(weights, key=lambda entry: min(positions.get(name, len(positions)) for name in entry.sources))


def _check(weights: Sequence[Entry], found: _Found, metadata: Metadata, unused: Sequence[str], like: str) -> None:
    problems = []
    for entry in weights:
        name = found.get(entry.name)
        if name is None:
            problems.append(f"{entry.name}: missing from the source")
        elif metadata.tensors[name].shape != entry.tensor.shape:
            shapes = f"{list(entry.tensor.shape)}, but {name} has {list(metadata.tensors[name].shape)}"
            problems.append(f"{entry.name}: expected the shape {shapes}")
    if problems:
        hint = f" (it also has {some_names(unused)})" if unused else ""
        raise MismatchError(
            f"the source does not fit {like}{hint}; give it the same names and shapes with --rules:"
            f"{bullet_list(problems)}"
        )
