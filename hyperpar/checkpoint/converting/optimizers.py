"""Prepares another tool's optimizer for an export, which can rename only what has hyperpar's names or its own."""

from typing import NamedTuple

from hyperpar.errors import MismatchError
from hyperpar.formats.optimizers import MINDSPORE, OPTAX, TORCH
from hyperpar.formats.own_names import positional_optimizers, with_own_names
from hyperpar.formats.reader import Reader
from hyperpar.formats.saved_optimizers import find_optimizers

_TOOLS = {TORCH: "PyTorch", OPTAX: "Optax", MINDSPORE: "MindSpore"}
# For each format that holds an optimizer, the tool whose names it takes as they are.
_OWN_CONVENTIONS = {"dcp": TORCH, "orbax": OPTAX, "mindspore": MINDSPORE, "deepspeed": None}


class Prepared(NamedTuple):
    reader: Reader
    notes: list[str]


def prepare_optimizers(reader: Reader, to: str, has_like: bool) -> Prepared:
    """Gives the optimizers hyperpar's names where the export needs that, and otherwise says what will differ.

    Raises:
        MismatchError: If the export needs the names, and the checkpoint only numbers the parameters.
    """
    if to not in _OWN_CONVENTIONS or find_optimizers(reader.metadata):
        return Prepared(reader, [])
    # Without a checkpoint to be like, the names stay where the format allows that, so a load undoes the conversion.
    rebuilds = has_like or _OWN_CONVENTIONS[to] is None
    notes = []
    for prefix in positional_optimizers(reader):
        problem = (
            f"{prefix}state is stored by position, as optimizer.state_dict() gives it, so {to} cannot name its "
            "parameters. Load it into the PyTorch model and optimizer with hyperpar.load, and convert what "
            "hyperpar.save makes of them"
        )
        if rebuilds:
            raise MismatchError(f"{problem}; or leave it out with --ignore {prefix.removesuffix('.') or 'state'}")
        notes.append(problem)

    for convention, tool in _TOOLS.items():
        view = None if convention == _OWN_CONVENTIONS[to] else with_own_names(reader, convention)
        if view is not None and rebuilds:
            renaming = f"the optimizer has {tool}'s names; the rules and this report use hyperpar's in their place"
            return Prepared(view, [*notes, renaming])
        if view is not None:
            notes.append(
                f"the optimizer keeps {tool}'s names, so only hyperpar.load will find it; to rename it, pass --like "
                "with a checkpoint of the program that will open the export"
            )
    return Prepared(reader, notes)
