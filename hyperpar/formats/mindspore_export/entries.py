"""What an export is made of: MindSpore's flat list of names, with what each name stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from hyperpar import dtypes
from hyperpar.dtypes import Array
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.metadata import StoredTensor


class Role(Enum):
    WEIGHT = auto()
    """A Parameter of a model, whether or not it is trained."""
    SLOT = auto()
    NUMBER = auto()
    """An optimizer's counter, setting or table of rates."""
    OTHER = auto()
    """What `append_dict` would add."""


class Stored(NamedTuple):
    reader: Reader
    name: str


@dataclass(frozen=True)
class Entry:
    """One name of the file."""

    name: str
    tensor: StoredTensor
    data: Stored | Array | str
    """An array is broadcast to the tensor's shape."""
    role: Role = Role.OTHER
    sources: tuple[str, ...] = ()
    """The source's names for it. A tied tensor has several, and what was worked out has none."""
    owner: str = ""
    """The name of its model or optimizer in the source."""
    key: str = ""
    """hyperpar's name for a slot or a number, such as `exp_avg` or `lr`."""
    parameters: tuple[str, ...] = ()
    """The source's names of a slot's parameter, or of those that a setting applies to."""

    def array(self) -> Array:
        return read_tensor(*self.data) if isinstance(self.data, Stored) else np.asarray(self.data)


@dataclass(frozen=True)
class OptimizerFacts:
    """What is known of an optimizer, apart from its entries."""

    kind: str
    step: int | None
    settings: Mapping[str, Mapping[str, Any]]
    """By the source's names of its parameters."""

    def setting(self, key: str, parameters: Sequence[str] = ()) -> float | None:
        """The number that these parameters, or else all of them, agree on."""
        values = [self.settings.get(name, {}).get(key) for name in parameters or self.settings]
        numbers = {as_number(value) for value in values}
        return numbers.pop() if len(numbers) == 1 else None


@dataclass
class Contents:
    entries: list[Entry] = field(default_factory=list)
    optimizers: dict[str, OptimizerFacts] = field(default_factory=dict)
    """By their entries' owner."""
    implied: dict[str, str] = field(default_factory=dict)
    """The source's values that other entries stand for, such as records, each with its owner."""
    notes: list[str] = field(default_factory=list)


def filled(shape: Sequence[int], dtype: str, value: Any) -> tuple[StoredTensor, Array]:
    """The tensor and the data of an entry whose elements are all one number."""
    return StoredTensor(tuple(shape), dtype), np.asarray(value).astype(dtypes.numpy_dtype(dtype))


def as_number(value: Any) -> float | None:
    is_array = isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind not in "cUSOMm"
    if is_array:
        return float(np.asarray(value).astype("float64").item())
    is_plain = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return float(value) if is_plain else None
