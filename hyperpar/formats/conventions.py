"""Finds another tool's optimizer in a checkpoint, by the conventions that the checkpoint's format declares."""

from hyperpar.formats.mindspore.optimizers import find_mindspore_optimizer
from hyperpar.formats.optimizers import MINDSPORE, OPTAX, TORCH, Convention, ForeignOptimizer, OptimizerQuery
from hyperpar.formats.orbax.optimizers import find_optax_optimizer
from hyperpar.formats.pytorch.optimizers import find_torch_optimizer

# The surest signs come first.
_CONVENTIONS: dict[str, Convention] = {
    TORCH: find_torch_optimizer,
    OPTAX: find_optax_optimizer,
    MINDSPORE: find_mindspore_optimizer,
}


def find_foreign_optimizer(query: OptimizerQuery) -> ForeignOptimizer | None:
    for name, find in _CONVENTIONS.items():
        if name in query.reader.metadata.optimizer_conventions:
            found = find(query)
            if found is not None:
                return found
    return None
