"""Checks the guess that a stored optimizer listed its parameters in the model's order."""

from collections.abc import Mapping, Sequence
from itertools import chain

from hyperpar.errors import MismatchError
from hyperpar.formats.optimizers import OptimizerQuery
from hyperpar.state.optimizers.record import OptimizerRecord

GUESSED_POSITION = "guessed_position"
"""In a record's details, the parameter's place in its group, if its name was worked out from that."""


def check_guessed_records(query: OptimizerQuery, records: Mapping[str, OptimizerRecord]) -> None:
    """As `check_guessed_names`, for the stored records by their parameters' names."""
    guessed = {name: record for name, record in records.items() if GUESSED_POSITION in record.details}
    groups: dict[int, list[str]] = {}
    for name in sorted(guessed, key=lambda name: guessed[name].details[GUESSED_POSITION]):
        groups.setdefault(guessed[name].group or 0, []).append(name)
    if groups and query.site.view.lazy:
        check_guessed_names(query, [groups[number] for number in sorted(groups)])


def check_guessed_names(query: OptimizerQuery, guessed_groups: Sequence[Sequence[str]]) -> None:
    """The program that resumes is usually the one that saved, so its optimizer is the best evidence of the order.

    Raises:
        MismatchError: If the stored positions fit that optimizer as well, but would mean other parameters there.
    """
    own_groups = query.parameters_by_group()
    if [len(names) for names in guessed_groups if names] != [len(names) for names in own_groups]:
        return
    shapes = query.parameters_in_model_order()
    pairs = list(zip(chain.from_iterable(guessed_groups), chain.from_iterable(own_groups), strict=True))
    fits_as_well = all(shapes.get(name) == shapes[own] for name, own in pairs)
    differing = next(((name, own) for name, own in pairs if name != own), None)
    if fits_as_well and differing is not None:
        raise MismatchError(
            f"the state of {query.site.name} is stored by position. In the model's order, one position means "
            f"{differing[0]}, but this optimizer has {differing[1]} there, and the checkpoint cannot tell which is "
            "right. If the saved optimizer was in the model's order, build this one so too. If it was built like "
            f"this one, pass ignore={query.site.name!r} this once, and call its load_state_dict yourself"
        )
