"""Joins the ranks' files into whole tensors. The files do not say how, so a split is never guessed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.naming import CosmosFile
from hyperpar.checkpoint.source import Source, StoredTensor
from hyperpar.errors import MismatchError, bullet_list
from hyperpar.formats.chunks import Chunk, ChunkedSource, slabs_of
from hyperpar.layout import Box
from hyperpar.rules import Merge
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.stored import same_value

Holders = list[tuple[CosmosFile, Source, str]]
# Other numbers, as in `mlp.0` and `mlp.2`, name tensors that are split differently.
_LAYER_NUMBER = re.compile(r"(\.(?:layers?|h|\w*blocks?|\w*experts)\.)\d+(?=\.)")


def merge(
    raw: Source, files: Mapping[CosmosFile, Source], rules: Sequence[Any], ignore: Callable[[str], bool]
) -> Source:
    merged = ChunkedSource(raw.format, raw.location, raw.unchecked)
    merged.step, merged.details = raw.step, raw.details
    holders: dict[str, Holders] = {}
    origins = {}
    for file, source in files.items():
        for inner in (*source.tensors, *source.values):
            if not ignore(name := f"{file.key}.{inner}"):
                holders.setdefault(name, []).append((file, source, inner))
                if origin := source.origins.get(inner):
                    origins[name] = Origin([("dict", file.key), *origin.path], origin.platform)
    merges = [(compile_pattern(rule.pattern), rule.dim) for rule in rules if isinstance(rule, Merge)]
    problems, unruled, alike = [], {}, []
    for name, held in holders.items():
        dim = next((dim for pattern, dim in merges if pattern.search(name)), None)
        _, first, inner = held[0]
        if any(inner in source.values for _, source, _ in held):
            merged.values[name] = first.values.get(inner)
            if not all(
                inner in own.values and same_value(own.values[inner], merged.values[name]) for _, own, _ in held
            ):
                problems.append(f"{name} differs between the files; leave it out with ignore")
        elif dim is not None and first.tensors[inner].shape:
            problems += _add_joined(merged, name, held, dim)
        elif all(_same(first, source, inner) for _, source, _ in held[1:]):
            chunk = Chunk(Box.whole(first.tensors[inner].shape), str(held[0][0]), partial(first.read_into, inner))
            merged.add(name, first.tensors[inner], [chunk])
            alike += [name] if len(held) > 1 and first.tensors[inner].shape else []
        elif len({file.mp for file, _, _ in held}) < len(held) or not first.tensors[inner].shape:
            problems.append(f"{name} differs between stages, experts or ranks, and is no part of one tensor")
        else:
            unruled[name] = first.tensors[inner]
    if problems:
        raise MismatchError(f"the files of {raw.location} cannot be merged:{bullet_list(problems)}")
    if unruled:
        raise MismatchError(_ask_for_rules(raw.location, unruled, alike))
    merged.origins = origins
    for name, held in holders.items():
        kept = {f"{file.key}.{source.ties.get(inner)}" for file, source, inner in held}
        if len(kept) == 1 and merged.tensors.get(other := kept.pop(), ()) == merged.tensors.get(name):
            merged.ties[name] = other
    return merged


def _add_joined(merged: ChunkedSource, name: str, held: Holders, dim: int) -> list[str]:
    parts = {file.mp or 0: source.tensors[inner] for file, source, inner in held}
    shape, dtype = next(iter(parts.values()))
    if not -len(shape) <= dim < len(shape):
        return [f"{name} has no dim {dim}: each part is {list(shape)}"]
    dim, boxes, end = dim % len(shape), {}, 0
    for rank, part in sorted(parts.items()):
        if len(part.shape) != len(shape) or part != (Box.whole(shape).along(dim, 0, part.shape[dim]).size, dtype):
            return [f"the parts of {name} do not fit together along dim {dim}: {', '.join(map(str, parts.values()))}"]
        boxes[rank] = Box.whole(shape).along(dim, end, part.shape[dim])
        end += part.shape[dim]
    chunks = [
        Chunk(boxes[file.mp or 0], str(file), partial(own.read_into, inner), file.mp) for file, own, inner in held
    ]
    merged.add(name, StoredTensor(Box.whole(shape).along(dim, 0, end).size, dtype), chunks)
    return []


def _same(first: Source, second: Source, name: str) -> bool:
    return first.tensors[name] == second.tensors[name] and all(
        np.array_equal(array, second.read_box(name, box)) for box, array in slabs_of(first, name)
    )


def _ask_for_rules(location: str, unruled: Mapping[str, StoredTensor], alike: list[str]) -> str:
    def general(name: str) -> str:
        return _LAYER_NUMBER.sub(r"\1*", name)

    patterns = {general(name): tensor for name, tensor in unruled.items()}
    tables = [
        f'[[rule]]\nkind = "merge"\npattern = {json.dumps(f"^{pattern}$")}\n'
        f'dim = "?"  # each rank has {list(tensor.shape)}\n'
        for pattern, tensor in patterns.items()
    ]
    notes = [
        f"#   {json.dumps(pattern)}\n" for pattern in dict.fromkeys(map(general, alike)) if pattern not in patterns
    ]
    heading = "# These are equal on all ranks, so they count as replicated. Add a rule for any that is split:\n"
    return (
        f"{len(unruled)} tensors differ between the _mp_N files of {location}, which do not say how they were split. "
        "Save this as a rules file, fill in each dim, and pass it as rules:\n\n"
        + "\n".join([*tables, *([heading + "".join(notes)] if notes else [])])
    )
