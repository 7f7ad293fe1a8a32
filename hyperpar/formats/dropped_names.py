"""The names that `safetensors.torch.save_model` dropped, because their tensors shared memory with another.

It notes each with the name that it kept, but not whether the dropped tensor was all of that one, or only a view of it.
"""

import re
from collections.abc import Mapping
from typing import Any

from hyperpar.formats.tiles import TileTable

WHOLE_TIES = {"hyperpar_ties": "whole"}
"""The note with which an export says that it dropped only tied names."""

_OUTPUT_LAYER = re.compile(r"(^|\.)(\w*head|embed_out|proj_out|output(_layer|_projection)?|decoder)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(\w*emb\w*|wte|shared)\.weight$")


def add_dropped_names(table: TileTable, notes: Mapping[str, Any], file: str) -> None:
    """Adds each as a tie. Unless it joins an embedding to an output layer, that is a guess, which only a load makes."""
    stored = set(table.tensors)
    is_own_export = WHOLE_TIES.items() <= notes.items()
    for alias, kept in notes.items():
        if not isinstance(kept, str) or kept not in stored or alias in stored:
            continue
        if not alias.endswith((".weight", f".{kept.rpartition('.')[2]}")):  # other notes may mention a tensor
            continue
        table.add_tie(alias, kept)
        if is_own_export:
            continue
        if _are_embeddings(alias, kept):
            table.notes.append(f"{_left_out(file, alias, kept)}; by their names, they are taken to be tied")
        else:
            table.guessed_ties.add(alias)
            table.notes.append(note_on_guessed_tie(file, alias, kept))


def note_on_guessed_tie(file: str, alias: str, kept: str) -> str:
    return (
        f"{_left_out(file, alias, kept)}, and may have been only a view of it. A load takes them to be tied if their "
        "shapes are equal; leave a view out with ignore="
    )


def _left_out(file: str, alias: str, kept: str) -> str:
    return f"{file} leaves out {alias}, which shared memory with {kept}"


def _are_embeddings(*names: str) -> bool:
    """Models tie an output layer to an embedding, and several embeddings to one another."""
    are_layers = all(_EMBEDDING.search(name) or _OUTPUT_LAYER.search(name) for name in names)
    return are_layers and any(map(_EMBEDDING.search, names))
