"""An optimizer's `state_dict` within a trainer's files, and how to show it by parameter name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from hyperpar.formats.moving import add_moved, add_renamed
from hyperpar.formats.pytorch.optimizers import Group, add_records, read_groups, slot_name, stored_shape
from hyperpar.formats.reader import read_tensor
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.layout import Shape
from hyperpar.metadata import Metadata, is_under
from hyperpar.state.optimizers.record import RESERVED_KEYS, STEP

Naming = Sequence[Sequence[str]]
"""For each parameter group, its parameters' names."""

# These buffers of BatchNorm have the shape of its parameters.
_BUFFER_ENDINGS = (".running_mean", ".running_var")


@dataclass(frozen=True)
class OptimizerStateDict:
    reader: TiledReader
    key: str
    """Where the reader has it. It is empty if the reader has nothing else."""
    groups: Sequence[Group]
    slots: Mapping[str, Mapping[str, str]]
    """For each parameter, as the groups refer to it, the reader's name for each slot."""

    def stored_naming(self) -> Naming | None:
        """The names, if the file has them."""
        naming = [group.get("param_names", group["params"]) for group in self.groups]
        return naming if all(isinstance(name, str) for names in naming for name in names) else None

    def shapes(self) -> list[list[Shape | None]]:
        tensors = self.reader.metadata.tensors
        return [[stored_shape(self.slots[str(own)], tensors) for own in group["params"]] for group in self.groups]


def find_state_dict(reader: TiledReader, key: str) -> OptimizerStateDict | None:
    """None unless it has PyTorch's usual form: `param_groups`, and for each parameter a flat dict in `state`."""
    prefix = f"{key}." if key else ""
    names = [name for name in reader.metadata.names if is_under(name, key)]
    group_names = [name for name in names if is_under(name, f"{prefix}param_groups")]
    groups = read_groups(reader, group_names) if group_names else None
    if groups is None:
        return None
    slots: dict[str, dict[str, str]] = {str(own): {} for group in groups for own in group["params"]}
    for name in set(names).difference(group_names):
        if name == f"{prefix}state" and reader.metadata.values.get(name) == {}:
            continue
        parameter, _, slot_key = name.removeprefix(f"{prefix}state.").rpartition(".")
        if parameter not in slots or (slot_key != STEP and slot_key in RESERVED_KEYS):
            return None
        slots[parameter][slot_key] = name
    return OptimizerStateDict(reader, key, groups, {own: dict(sorted(keys.items())) for own, keys in slots.items()})


def possible_parameters(metadata: Metadata, stored_names: Mapping[str, str]) -> dict[str, Shape]:
    """Of a model's leaves, by their own names, the shapes of those that an optimizer may have trained."""
    shapes = {}
    for name, stored in stored_names.items():
        tensor = metadata.tensors.get(stored)
        if tensor is None or stored in metadata.ties or f".{name}".endswith(_BUFFER_ENDINGS):
            continue
        if "float" in tensor.dtype or "complex" in tensor.dtype:
            shapes[name] = tensor.shape
    return shapes


def add_state_dict(
    table: TileTable, stored: OptimizerStateDict, naming: Naming | None, optimizer: str, *, is_guess: bool = False
) -> None:
    """Adds an optimizer. Any scheduler should be in the table already.

    Args:
        table: The checkpoint so far.
        stored: The optimizer.
        naming: Its parameters' names. Without them, it keeps PyTorch's form, for a load to match with its target.
        optimizer: Its name in the table.
        is_guess: As for `add_records`.
    """
    if naming is None:
        add_moved(table, stored.reader, stored.key, optimizer)
        return
    slot_names = {}
    slot_keys: dict[str, None] = {}
    for group, names in zip(stored.groups, naming, strict=True):
        for own, parameter in zip(group["params"], names, strict=True):
            for key, name in stored.slots[str(own)].items():
                slot_keys[key] = None
                count = _count(stored.reader, name) if key == STEP else None
                if count is None:
                    slot_names[slot_name(key, parameter, optimizer)] = name
                else:
                    table.values[slot_name(key, parameter, optimizer)] = count
    add_renamed(table, stored.reader, slot_names)
    for name in slot_names:  # a slot is known by its name alone
        table.origins.pop(name, None)
    groups = [{**group, "params": names} for group, names in zip(stored.groups, naming, strict=True)]
    add_records(table, groups, slot_keys, optimizer, is_guess=is_guess)


def _count(reader: TiledReader, name: str) -> int | None:
    """A step that is stored as a tensor, as the integer that hyperpar stores."""
    tensor = reader.metadata.tensors.get(name)
    if tensor is None or prod(tensor.shape) != 1:
        return None
    value = float(read_tensor(reader, name).reshape(()))
    return int(value) if value.is_integer() else None
