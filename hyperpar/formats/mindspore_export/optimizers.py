"""Turns an optimizer that is stored by parameter into the Parameters that MindSpore's optimizer has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hyperpar.formats.mindspore.slots import GLOBAL_STEP
from hyperpar.formats.mindspore_export import classes
from hyperpar.formats.mindspore_export.entries import Contents, Entry, OptimizerFacts, Role, Stored, as_number, filled
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.layout import Shape
from hyperpar.state.optimizers.record import MASTER_COPY, RECORD, STEP, OptimizerRecord, decode_each

LIKE_REMEDY = "pass --like with a checkpoint that the MindSpore program wrote"


class OptimizerEntries(ABC):
    """Adds one optimizer to the contents of an export.

    Args:
        reader: The source.
        optimizer: The optimizer.
        weight_name: Gives a parameter's name in the file, from its name in the source.
        contents: What to add to.
    """

    def __init__(
        self, reader: Reader, optimizer: SavedOptimizer, weight_name: Callable[[str], str], contents: Contents
    ) -> None:
        self._reader = reader
        self._metadata = reader.metadata
        self._optimizer = optimizer
        self._weight_name = weight_name
        self._contents = contents
        self._parameters = {optimizer.model_prefix + name: own for name, own in optimizer.parameters.items()}
        records = {name: own.record for name, own in self._parameters.items() if own.record is not None}
        self._record = next(iter(records.values()), OptimizerRecord(""))
        distinct = {id(record): record for record in records.values()}
        decoded = {key: decode_each(record.hyperparameters) for key, record in distinct.items()}
        self._settings = {name: decoded[id(record)] for name, record in records.items()}
        self._facts = OptimizerFacts(self._record.optimizer, self._stored_step(), self._settings)

    def add(self) -> None:
        name = self._optimizer.name
        self._contents.optimizers[name] = self._facts
        for parameter in self._parameters.values():
            stored = [parameter.entries[key] for key in (RECORD, STEP) if key in parameter.entries]
            self._contents.implied |= {own: name for own in stored if own in self._metadata.values}
        self._contents.entries += [replace(entry, owner=name) for entry in self._entries()]

    def _note(self, text: str) -> None:
        self._contents.notes.append(f"{self._optimizer.name or 'the optimizer'}: {text}")

    def _stored_step(self) -> int | None:
        metadata = self._metadata
        names = [own.entries[STEP] for own in self._parameters.values() if STEP in own.entries]
        values = [
            metadata.values[name] if name in metadata.values else read_tensor(self._reader, name) for name in names
        ]
        steps = {int(step) for step in map(as_number, values) if step is not None and 0 <= step < 2**63}
        if len(steps) > 1:
            self._note(f"the steps range from {min(steps)} to {max(steps)}; MindSpore's one count is the greatest")
        return max(steps, default=None)

    def _slots(self, parameter: str, kind: str | None) -> dict[str, Entry]:
        """A parameter's stored slots. Without a kind, those that have no native name keep hyperpar's."""
        slots = {}
        for key, stored in self._parameters[parameter].entries.items():
            if key == STEP or stored not in self._metadata.tensors:
                continue
            keeps_name = kind is None or key == MASTER_COPY
            name = stored if keeps_name else classes.slot_prefix(kind or "", key) + self._weight_name(parameter)
            name = self._metadata.native_names.get(stored, name)
            data = Stored(self._reader, stored)
            tensor = self._metadata.tensors[stored]
            slots[key] = Entry(name, tensor, data, Role.SLOT, (stored,), key=key, parameters=(parameter,))
        return slots

    @abstractmethod
    def _entries(self) -> Iterator[Entry]:
        """Its slots and its numbers."""


def run_step(reader: Reader) -> int | None:
    """The training step, for an optimizer that counts none."""
    metadata = reader.metadata
    if metadata.step is not None:
        return metadata.step
    for name in ("step", "step_num", GLOBAL_STEP, "state.step"):
        is_scalar = name in metadata.tensors and metadata.tensors[name].shape in ((), (1,))
        step = as_number(read_tensor(reader, name) if is_scalar else metadata.values.get(name))
        if step is not None and 0 <= step < 2**63:
            return int(step)
    return None


def number(name: str, key: str, shape: Shape, dtype: str, value: Any) -> Entry:
    return Entry(name, *filled(shape, dtype, value), Role.NUMBER, key=key)


def beside(slot: Entry, prefix: str, key: str, value: float) -> Iterator[Entry]:
    """A slot that hyperpar does not store, since one number stands for it. It is named after one that has `prefix`."""
    if prefix in slot.name:
        name = slot.name.replace(prefix, f"{key}.", 1)
        yield Entry(name, *filled(*slot.tensor, value), Role.SLOT, key=key, parameters=slot.parameters)
