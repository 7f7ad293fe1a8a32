"""Tells the user of a step that is not finite, and of the way back."""

from collections.abc import Sequence

from hyperpar.runs.catalog import Catalog
from hyperpar.runs.run import Run

_SHOWN_NAMES = 3


def describe_non_finite(names: Sequence[str], count: int | None) -> str:
    """Takes the first of the tensors' names, and how many there are in all, if that is known."""
    shown = names[:_SHOWN_NAMES]
    if count is None:
        more = " and more" if len(names) > len(shown) else ""
    else:
        more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return f"there is a NaN or +inf in {', '.join(shown)}{more}"


def way_back(run: Run, catalog: Catalog, step: int) -> str:
    last_finite = catalog.last_finite(before=step)
    if last_finite is None:
        return "No earlier step is known to be finite"
    return (
        f"The last finite step is {last_finite}, and it is kept. To go back to it, call roll_back, or run "
        f"{run.rollback_command(last_finite)}"
    )
