"""Describes how a model's parameters are sharded."""

from typing import Any

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.layout.entries import Entry, make_entry
from hyperpar.layout.files import Layout
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.dispatch import Dispatcher
from hyperpar.platform.registry import get_platform, job_platform
from hyperpar.platform.views import TensorView


def get_current_layout(model: Any) -> Layout:
    """`{"<rank>": {"<parameter>": entry}}` for this rank alone. It does not communicate."""
    job = job_platform()
    return {str(job.get_rank()): _entries(model, job.get_world_size())}


def get_global_layout(model: Any) -> Layout:
    """Every rank's layout, on every rank. Collective."""
    job = Collectives(job_platform())
    gathered = job.gather_from(lambda: msgspec.msgpack.encode(_entries(model, job.size)))
    return {str(rank): msgspec.msgpack.decode(data) for rank, data in enumerate(gathered)}


def _entries(model: Any, world_size: int) -> dict[str, Entry]:
    if isinstance(model, str):  # get_platform would take it for a platform's name
        raise InvalidValueError(f"expected a model, found the text {model!r}")
    dispatcher = Dispatcher()
    branch = dispatcher.expand(model)
    entries: dict[str, Entry] = {}
    for name, parameter in get_platform(model).named_parameters(model):
        if name in entries:
            raise InvalidValueError(f"two parameters are both called {name!r}; rename one")
        # Some models, rather than their parameters, know the sharding.
        child = branch.children.get(name) if branch else None
        try:
            view = child if isinstance(child, TensorView) else dispatcher.view_tensor(parameter)
            if view is None:
                raise InvalidValueError(f"expected a tensor, found a {type(parameter).__name__}")
            entries[name] = make_entry(view.dtype, view.shape, view.boxes, view.mesh_layout(), world_size)
        except InvalidValueError as error:
            raise InvalidValueError(f"parameter {name!r}: {error}") from error
    return entries
