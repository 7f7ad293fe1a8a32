"""Finds what a weight is tied to, also in a DCP checkpoint, which stores each of its names as a copy."""

from collections.abc import Iterable

import numpy as np

from hyperpar.formats.pytorch.exports.contents import Contents, Stored
from hyperpar.formats.reader import read_box
from hyperpar.formats.tiles import slabs_of


def tied_name(like: Contents, name: str, candidates: Iterable[str]) -> str | None:
    """The one of the candidates that is the same tensor as `name`, if there is any."""
    wanted = like.entries[name].content
    others = {own: like.entries[own].content for own in candidates if own in like.entries}
    alike = {own: other for own, other in others.items() if isinstance(other, Stored) and other.tensor == wanted.tensor}
    recorded = next((own for own, other in alike.items() if other.identity == wanted.identity), None)
    if recorded is not None:
        return recorded

    # A running average starts as a copy too, so only a trained matrix of the same model counts.
    trained = {
        optimizer.model_prefix + parameter
        for optimizer in like.optimizers
        if name.startswith(optimizer.model_prefix)
        for parameter in optimizer.parameters
    }
    if like.reader.metadata.format != "dcp" or name in trained or len(wanted.tensor.shape) < 2:
        return None
    equal = [own for own, other in alike.items() if own in trained and _are_equal_by_design(wanted, other)]
    return equal[0] if len(equal) == 1 else None


def _are_equal_by_design(first: Stored, second: Stored) -> bool:
    """Tensors that are all zeros, or all ones, are equal by chance."""
    varies = False
    for box, slab in slabs_of(first.reader, first.name):
        if not np.array_equal(slab, read_box(second.reader, second.name, box)):
            return False
        varies = varies or bool((slab != slab.flat[0]).any())
    return varies
