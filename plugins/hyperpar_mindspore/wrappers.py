"""Tells MindSpore's Cells that only wrap a network, as for mixed precision or a pipeline, from its layers."""

import inspect
from functools import lru_cache
from typing import Any


def is_built_in_wrapper(cell: Any, name: str) -> bool:
    """Whether one of MindSpore's own classes is made from the child called `name`, as `PipelineCell(network)` is."""
    cell_type: type = type(cell)
    return name.lstrip("_") in _first_arguments(cell_type)


@lru_cache(maxsize=256)
def _first_arguments(cell_type: type) -> frozenset[str]:
    names = set()
    for base in cell_type.__mro__:
        constructor = vars(base).get("__init__")
        if base.__module__.startswith("mindspore.") and inspect.isfunction(constructor):
            _, *arguments = inspect.signature(constructor).parameters
            names.update(arguments[:1])
    return frozenset(names)
