"""Settles the stored names that depend on the state: those that a tool has since changed, and guessed ties."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from hyperpar.checkpoint.loading.adapting import Adapted
from hyperpar.formats.conventions import weight_norm_names
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import Metadata
from hyperpar.platform.registry import unwrap_name
from hyperpar.rules import Rules
from hyperpar.rules.mapping import map_leaves
from hyperpar.rules.routes import MappedLeaf


def with_other_names(adapted: Adapted, rules: Rules) -> Adapted:
    metadata = adapted.reader.metadata

    @cache
    def wanted() -> dict[str, MappedLeaf]:
        return {leaf.name: leaf for leaf in map_leaves(adapted.state.leaves, rules).leaves}

    new_names = weight_norm_names(metadata, wanted)
    untied = _wrong_guesses(metadata, wanted)
    if not new_names and not untied:
        return adapted
    return _shown_as(adapted, {new_names.get(name, name): name for name in metadata.names if name not in untied})


def with_omitted_ties(adapted: Adapted, ties: Mapping[str, str]) -> Adapted:
    """Shows a tied tensor under the names that its files leave out, too."""
    metadata = adapted.reader.metadata
    added = {alias: name for alias, name in ties.items() if alias not in metadata and name in metadata.tensors}
    if not added:
        return adapted
    return _shown_as(adapted, {name: name for name in metadata.names} | added)


def _shown_as(adapted: Adapted, stored_names: Mapping[str, str]) -> Adapted:
    originals = adapted.original_names
    if originals is not None:
        originals = {name: originals[stored] for name, stored in stored_names.items() if stored in originals}
    reader = RenamedReader(adapted.reader, stored_names)
    return replace(adapted, reader=reader, original_names=stored_names if originals is None else originals)


def _wrong_guesses(metadata: Metadata, list_wanted: Callable[[], Mapping[str, MappedLeaf]]) -> set[str]:
    """The guessed ties that the state shows to have been views. `save_model` refuses a view of the same shape."""
    if not metadata.guessed_ties:
        return set()
    shapes = {unwrap_name(name): leaf.shape for name, leaf in list_wanted().items()}
    return {
        alias
        for alias in metadata.guessed_ties
        if shapes.get(unwrap_name(alias)) not in (None, metadata.tensors[alias].shape)
    }
