"""Leaves the names that `ignore=` matches out of a save, in such a way that a load which ignores them fits the rest."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.metadata import Container, enclosing_names
from hyperpar.platform import codec
from hyperpar.rules import Rules
from hyperpar.rules.mapping import map_leaves
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NO_NAMES, NameFilter
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, parse_record
from hyperpar.state.paths import key_text


@dataclass(frozen=True)
class Ignore:
    """Tells whether a save was asked to leave a name out.

    Args:
        names: The program's patterns.
        program_name: For a store that changes the state's names, gives what the program calls a leaf, or None for a
            leaf that the store added.
    """

    names: NameFilter = NO_NAMES
    program_name: Callable[[str], str | None] = str

    def __call__(self, name: str) -> bool:
        program_name = self.program_name(name)
        return program_name is not None and self.names(program_name)


class Omitted(NamedTuple):
    """What a save leaves out."""

    state_names: Collection[str] = ()
    """The leaves of which no part is stored."""
    stored_names: Collection[str] = ()
    idle_patterns: Sequence[str] = ()


def find_omitted(leaves: Leaves, rules: Rules, ignore: Ignore) -> Omitted:
    """Matches the patterns against the state's names, and against those that the rules make of them.

    Raises:
        InvalidValueError: If the rules join an ignored leaf with one that is not ignored.
    """
    if not ignore.names:
        return Omitted()
    sources = _sources(leaves, rules)
    omitted = _matching(sources, ignore)
    needed_records = _needed_records(leaves, _stored_sources(sources, omitted))
    omitted = {name for name in omitted if needed_records.isdisjoint(sources[name])}

    state_names = {source for name in omitted for source in sources[name]} - _stored_sources(sources, omitted)
    never_stored = [node.name for node in leaves.kept] + [node.position.name for node in leaves.optimizers]
    all_names = [*sources, *leaves.tensors, *leaves.values, *leaves.per_rank, *never_stored]
    return Omitted(state_names, omitted, _idle_patterns(all_names, ignore))


def without(leaves: Leaves, names: Collection[str]) -> Leaves:
    """The leaves but for some, which the records of their containers no longer list either."""
    if not names:
        return leaves

    def rest(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: item for name, item in table.items() if name not in names}

    leaves = replace(
        leaves,
        tensors=rest(leaves.tensors),
        values=rest(leaves.values),
        per_rank=rest(leaves.per_rank),
        origins=rest(leaves.origins),
    )
    emptied = _enclosing(names) - _enclosing([*leaves.tensors, *leaves.values, *leaves.per_rank, ""])
    containers = {
        name: [_without_keys(container, name, emptied) for container in own]
        for name, own in leaves.containers.items()
        if name not in emptied
    }
    configs = {name: files for name, files in leaves.configs.items() if name not in emptied}
    outlines = {name: text for name, text in leaves.outlines.items() if name not in emptied}
    return replace(leaves, containers=containers, configs=configs, outlines=outlines)


def _sources(leaves: Leaves, rules: Rules) -> dict[str, list[str]]:
    """For each stored name, the leaves of the state that go into it."""
    if not rules:
        return {name: [name] for name in (*leaves.tensors, *leaves.values, *leaves.per_rank)}
    return {leaf.name: [route.state_name for route in leaf.routes] for leaf in map_leaves(leaves, rules).leaves}


def _matching(sources: Mapping[str, Sequence[str]], ignore: Ignore) -> set[str]:
    matching = set()
    problems = []
    for stored_name, state_names in sources.items():
        wanted = [name for name in state_names if not ignore(name)]
        if not wanted or ignore(stored_name):
            matching.add(stored_name)
        elif len(wanted) < len(state_names):
            ignored = next(filter(ignore, state_names))
            problems.append(f"{stored_name} joins {ignored}, which is ignored, with {wanted[0]}, which is not")
    if problems:
        raise InvalidValueError(
            f"ignore= leaves out only a part of what the rules join; ignore all parts or none:{bullet_list(problems)}"
        )
    return matching


def _stored_sources(sources: Mapping[str, Sequence[str]], omitted: Collection[str]) -> set[str]:
    return {source for name, state_names in sources.items() if name not in omitted for source in state_names}


def _needed_records(leaves: Leaves, stored: Iterable[str]) -> set[str]:
    """A load learns from a parameter's record which slots it has, so the record stays for as long as any slot does."""
    needed: set[str] = set()
    if not leaves.links:
        return needed
    with_data = _enclosing(stored)
    for name, link in leaves.links.items():
        is_record = f".{link.prefix}".endswith(f".{RECORD}.") and name in leaves.values
        if is_record and name not in with_data:
            optimizer_prefix = link.prefix.removesuffix(f"{RECORD}.")
            slot_keys = [*parse_record(leaves.values[name], name).slots, MASTER_COPY]
            if any(f"{optimizer_prefix}{key}.{link.parameter}" in with_data for key in slot_keys):
                needed.add(name)
    return needed


def _idle_patterns(names: Sequence[str], ignore: Ignore) -> list[str]:
    patterns = ignore.names.patterns
    return [pattern for pattern in patterns if not any(map(replace(ignore, names=NameFilter(pattern)), names))]


def _enclosing(names: Iterable[str]) -> set[str]:
    return {enclosing for name in names for enclosing in enclosing_names(name)}


def _without_keys(container: Container, name: str, emptied: Collection[str]) -> Container:
    prefix = f"{name}." if name else ""
    keys = [key for key in container.keys if prefix + key_text(codec.decode(key)) not in emptied]
    return msgspec.structs.replace(container, keys=keys)
