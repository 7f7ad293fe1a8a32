"""Gives a conversion to hyperpar's own format the keys and the structure of another checkpoint."""

from collections.abc import Mapping
from dataclasses import replace

from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.metadata import Metadata, renamed
from hyperpar.state.names import some_names


def made_like(reader: Reader, like: Metadata) -> tuple[RenamedReader, list[str]]:
    """Also returns notes on what differs. An optimizer keeps its own slots, since a load can carry those over.

    Raises:
        MismatchError: If the source lacks a tensor of the other checkpoint, or has it in another shape.
    """
    source = reader.metadata
    prefixes = _paired_prefixes(source, like)
    stored_names = {_with_new_prefix(name, prefixes): name for name in source.names}
    if len(stored_names) < len(source.names):
        stored_names = {name: name for name in source.names}
    stored_names = _omitted_ties(stored_names, like) | stored_names
    shown = renamed(source, stored_names)

    optimizers = tuple(optimizer.prefix for metadata in (shown, like) for optimizer in find_optimizers(metadata))
    wanted = [name for name in like.names if not name.startswith(optimizers) and name not in like.per_rank]
    _check_has_weights(shown, like, wanted)
    missing = [name for name in wanted if name not in shown]
    extra = [name for name in shown.names if not name.startswith(optimizers) and name not in like]
    notes = []
    if missing:
        notes.append(f"{like.location} has {some_names(missing)}, which the source lacks, and so does the result")
    if extra:
        notes.append(f"the result keeps {some_names(extra)}, which {like.location} lacks")

    structure = renamed(like, {name: name for name in like.names if name in shown})
    has_same_leaves = not missing and not extra
    metadata = replace(
        shown,
        origins={**shown.origins, **structure.origins},
        containers=structure.containers if has_same_leaves else shown.containers,
        native_names=structure.native_names,
    )
    return RenamedReader(reader, stored_names, metadata), notes


def _paired_prefixes(source: Metadata, like: Metadata) -> dict[str, str]:
    """Pairs a lone optimizer and its model with their counterparts, and any key with one that has the same names."""
    own_optimizers = find_optimizers(source)
    other_optimizers = find_optimizers(like)
    prefixes = {}
    if len(own_optimizers) == len(other_optimizers) == 1:
        prefixes[own_optimizers[0].prefix] = other_optimizers[0].prefix
        prefixes[own_optimizers[0].model_prefix] = other_optimizers[0].model_prefix
    own_keys = _tensors_by_key(source)
    other_keys = _tensors_by_key(like)
    for key, names in own_keys.items():
        alike = [other for other, other_names in other_keys.items() if other_names == names and other not in own_keys]
        if key not in other_keys and len(alike) == 1:
            prefixes.setdefault(key, alike[0])
    return prefixes


def _omitted_ties(stored_names: Mapping[str, str], like: Metadata) -> dict[str, str]:
    """The source's name for each tied name that only `like` has. MindSpore's files hold a tied weight once."""
    holders = {name: like.ties.get(name, name) for name in like.tensors if name not in like.guessed_ties}
    by_holder = {holder: stored_names[name] for name, holder in holders.items() if name in stored_names}
    omitted = (name for name, holder in holders.items() if name not in stored_names and holder in by_holder)
    return {name: by_holder[holders[name]] for name in omitted}


def _tensors_by_key(metadata: Metadata) -> dict[str, set[str]]:
    names_by_key: dict[str, set[str]] = {}
    for name in metadata.tensors:
        key, dot, rest = name.partition(".")
        if dot:
            names_by_key.setdefault(key + dot, set()).add(rest)
    return names_by_key


def _with_new_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    prefix = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)
    return name if prefix is None else prefixes[prefix] + name.removeprefix(prefix)


def _check_has_weights(shown: Metadata, like: Metadata, wanted: list[str]) -> None:
    """A counter or a random key may be missing. A weight may not."""
    problems = []
    for name in wanted:
        expected = like.tensors.get(name)
        found = shown.tensors.get(name)
        is_weight = expected is not None and bool(expected.shape) and "float" in expected.dtype
        if is_weight and expected is not None and (found is None or found.shape != expected.shape):
            problems.append(f"{name}: expected {expected}, found {found or 'nothing'}")
    if problems:
        raise MismatchError(
            f"{shown.location} does not fit {like.location}; pass rules for the names and layouts:"
            f"{bullet_list(problems)}"
        )
