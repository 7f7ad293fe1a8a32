"""The two forms in which a state that another tool saved for each process can be loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.rank_records import pack_record
from hyperpar.state.paths import Position
from hyperpar.state.trees import tree_leaves


def state_values(name: str, state: Any) -> dict[str, Any]:
    """One process's state, under the names that a save of its object would give it."""
    return {position.name: value for position, value in tree_leaves({name: state}, Position())}


def packed_records(name: str, states: Sequence[Any]) -> tuple[Array, list[int]]:
    """All the states as the tensor that a save of a `PerRank` would store, and the length of each one's record."""
    records = [pack_record(name, state) for state in states]
    return dtypes.as_raw(np.frombuffer(b"".join(records), np.uint8)), [len(record) for record in records]
