"""Rules say how a program's tensors relate to the stored ones. The same rules serve saving and loading."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from hyperpar.checkpoint.format.manifest import Origin
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.checkpoint.state.per_rank import PerRank
from hyperpar.errors import InvalidValueError
from hyperpar.platform import TensorView

Rules = tuple[Any, ...]
RulesLike = Sequence[Any] | str | os.PathLike[str] | None


class StoredState(NamedTuple):
    tensors: dict[str, TensorView]
    values: dict[str, Any]
    origins: dict[str, Origin]
    per_rank: dict[str, PerRank]


def as_rules(rules: RulesLike) -> Rules:
    if rules:
        raise InvalidValueError(f"expected rules, found {rules!r:.80}")
    return ()


def stored_state(flat: FlatState, rules: Rules) -> StoredState:
    return StoredState(flat.tensors, flat.values, flat.origins, flat.per_rank)
