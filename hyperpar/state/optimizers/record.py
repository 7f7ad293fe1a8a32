"""The leaf that says, for one parameter, which optimizer trained it and how.

It is one line of JSON, so that thousands of parameters cost one encoding. Every parameter has its own, so that pipeline
stages never collide, and it is found again under any renaming of the parameter.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.platform import codec

# The keys that hyperpar itself puts beside an optimizer's slots.
RECORD = "hyperparameters"
STEP = "step"
SHARED = "shared"
MASTER_COPY = "master_copy"
RESERVED_KEYS = (RECORD, STEP, SHARED)

Form = Literal["like_parameter", "tensor", "value", "nest"]
"""What a slot is: a tensor with its parameter's shape and dtype, another tensor, a plain value, or a container."""


class Schedule(msgspec.Struct, frozen=True):
    """One parameter group's part of a scheduler."""

    group_count: int
    """How many groups the optimizer had."""
    items: dict[str, Any]
    """The group's item of each list that was so long, by the list's path."""


class OptimizerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The values in its tables are encoded."""

    optimizer: str
    hyperparameters: dict[str, Any] = {}
    slots: dict[str, Form] = {}
    counters: dict[str, Any] = {}
    details: dict[str, Any] = {}
    group: int | None = None
    """The parameter's group, if there are several, since a scheduler knows them by their order."""
    extras: list[str] = []
    """The names of the optimizer's extras, within its own name."""
    schedules: dict[str, Schedule] = {}
    """By the scheduler's name in the state."""


def record_text(record: OptimizerRecord) -> str:
    return msgspec.json.encode(record, order="sorted").decode()


def parse_record(text: Any, name: str) -> OptimizerRecord:
    try:
        record = msgspec.json.decode(text, type=OptimizerRecord)
        items = [schedule.items for schedule in record.schedules.values()]
        for values in (record.hyperparameters, record.counters, record.details, *items):
            decode_each(values)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise DamagedError(f"the stored {name} does not describe an optimizer: {error}") from None
    return record


def differ_only_in_grouping(texts: Iterable[Any]) -> bool:
    """Whether these are all records, which agree but for the groups around their parameter.

    Two pipeline stages may share a tied parameter, and yet have different groups.
    """
    try:
        records = [msgspec.json.decode(text, type=OptimizerRecord) for text in texts]
    except (msgspec.DecodeError, TypeError):
        return False
    return len({record_text(msgspec.structs.replace(record, group=None, schedules={})) for record in records}) == 1


def encode_each(values: Mapping[str, Any]) -> dict[str, Any]:
    encoded = {}
    for key, value in values.items():
        try:
            encoded[key] = codec.encode(value)
        except InvalidValueError as error:
            raise InvalidValueError(f"the optimizer's {key!r}: {error}") from None
    return encoded


def decode_each(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: codec.decode(value) for key, value in values.items()}
