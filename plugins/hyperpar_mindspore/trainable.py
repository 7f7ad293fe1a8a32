"""The parameters of a Cell that train, for `hyperpar.Trainable`."""

from typing import Any

import mindspore as ms

from hyperpar.errors import InvalidValueError
from hyperpar.platform import Branch, Kept
from hyperpar_mindspore import cells

_CHANGES_IN_TRAINING = (
    "hyperpar.Trainable stores only parameters with requires_grad, so this is not restored. If training changes it, "
    "as it does batch-norm statistics, put the whole model in the state and leave the frozen weights out with ignore="
)

# MindSpore keeps a norm's statistics in Parameters that look like frozen weights.
_STATISTICS_PREFIXES = ("moving_", "running_")


def expand(root: Any, whole: Branch) -> Branch:
    """Puts a `Kept` around the children of `whole`, a Cell's branch, that do not train.

    Raises:
        InvalidValueError: If none trains.
    """
    tensors = cells.tensors_of(root)
    trained = {path for path, tensor in tensors.items() if isinstance(tensor, ms.Parameter) and tensor.requires_grad}
    if not trained:
        raise InvalidValueError(
            f"no parameter of this {type(root).__name__} has requires_grad, so Trainable would store nothing; set it "
            "on those that train, or put the model itself in the state"
        )
    stored = trained | {path for path, child in whole.children.items() if cells.is_optimizer(child)}
    children = dict(whole.children)
    for path in children.keys() - stored:
        warning = None if _is_frozen_weight(path, tensors.get(path)) else _CHANGES_IN_TRAINING
        children[path] = Kept(children[path], warning)
    return Branch(children, lambda loaded: whole.rebuild({path: loaded[path] for path in stored}))


def _is_frozen_weight(path: str, tensor: Any) -> bool:
    if not isinstance(tensor, ms.Parameter):
        return False
    is_statistic = path.rpartition(".")[2].startswith(_STATISTICS_PREFIXES)
    is_counter_or_scale = tensor.size == 1 and not path.endswith(("weight", "bias"))
    return not is_statistic and not is_counter_or_scale
