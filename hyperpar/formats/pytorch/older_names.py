"""The names that PyTorch used to give to tensors, and that its own loading hooks still accept."""

import re
from collections.abc import Callable, Collection

from hyperpar.metadata import Metadata
from hyperpar.platform.registry import unwrap_name

_TODAY = re.compile(r"(?:^|\.)parametrizations\.(\w+)\.original1$")


def weight_norm_names(metadata: Metadata, list_wanted: Callable[[], Collection[str]]) -> dict[str, str]:
    """For the tensors of an old `weight_norm`, and for an optimizer's state of them, the names that they have today.

    Args:
        metadata: The checkpoint.
        list_wanted: Gives the names that the state asks for. A state that still has the old names keeps them.

    Returns:
        The new name for each stored one that changes.
    """
    stems = [name.removesuffix("_g") for name in metadata.names if name.endswith("_g")]
    stems = [stem for stem in stems if f"{stem}_v" in metadata]
    if not stems:
        return {}
    wanted = set(map(unwrap_name, list_wanted()))
    parametrized = {found[1] for found in map(_TODAY.search, wanted) if found}

    new_names: dict[str, str] = {}
    for stem in stems:
        module, dot, attribute = stem.rpartition(".")
        today = f"{module}{dot}parametrizations.{attribute}"
        has_old_name = unwrap_name(f"{stem}_g") in wanted
        if attribute in parametrized and not has_old_name and f"{today}.original0" not in metadata:
            new_names |= {f"{stem}_g": f"{today}.original0", f"{stem}_v": f"{today}.original1"}
    return new_names
