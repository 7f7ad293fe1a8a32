"""Gives layers and experts their numbers in the whole model. Each rank has numbered its own from 0."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.flat_ranges import flat_slice
from hyperpar.formats.late_tiles import flattened
from hyperpar.formats.megatron.folders import Grid

_LAYER = re.compile(r"((?:[^.]+\.)*?layers\.)(\d+)(\..+)")
_NUMBERED_EXPERT = re.compile(r"(.*\.local_experts\.|.*\.experts\.linear_fc\d\.(?:weight|bias))(\d+)(\..+|)")
_FUSED_EXPERTS = re.compile(r"(.*\.experts\.)(weight[12])")
_OF_AN_EXPERT = re.compile(r"(?<![^.])(?!shared_)\w*experts\.")


def is_of_an_expert(name: str) -> bool:
    return bool(_OF_AN_EXPERT.search(name))


class LayerNumbers:
    """The layers go through the stages once for each virtual chunk."""

    def __init__(self, names: Mapping[tuple[int, int], Iterable[str]], arguments: Mapping[str, Any]) -> None:
        """`names` has those of each chunk and stage."""
        order = sorted(names)
        if arguments.get("schedules_method") == "dualpipev":  # MindSpeed's second chunks go back through the stages
            order.sort(key=lambda part: (part[0], -part[1] if part[0] else part[1]))
        self._shifts: dict[tuple[int, int, str], int] = {}
        counts: dict[str, int] = {}
        for position, (chunk, stage) in enumerate(order):
            for stack, numbers in _layers_by_stack(names[chunk, stage]).items():
                shift = counts.get(stack, 0) - min(numbers) if stack in counts else 0
                # MindSpeed's empty layers have numbers, and nothing in the files.
                if arguments.get("noop_layers") and stack.endswith(("decoder.layers.", "encoder.layers.")):
                    shift = position * arguments["num_layers"] // len(order)
                self._shifts[chunk, stage, stack] = shift
                counts[stack] = max(numbers) + shift + 1
        self.notes = []
        found = counts.get("decoder.layers.")
        expected = arguments.get("num_layers")
        if len(order) > 1 and found and expected and found != expected and not arguments.get("noop_layers"):
            self.notes.append(
                f"the stages' layers are numbered from 0 to {found - 1}, although args has {expected} layers"
            )

    def renamed(self, name: str, chunk: int, stage: int) -> str:
        match = _LAYER.fullmatch(name)
        if match is None:
            return name
        return f"{match[1]}{int(match[2]) + self._shifts[chunk, stage, match[1]]}{match[3]}"


def _layers_by_stack(names: Iterable[str]) -> dict[str, set[int]]:
    layers: dict[str, set[int]] = {}
    for match in filter(None, map(_LAYER.fullmatch, names)):
        layers.setdefault(match[1], set()).add(int(match[2]))
    return layers


class ExpertNumbers:
    def __init__(self, names: Iterable[str], arguments: Mapping[str, Any], grid: Grid, location: str) -> None:
        """`names` are those of all the ranks."""
        self._location = location
        self._is_spread = grid.ep > 1
        total = arguments.get("num_experts")
        numbers = [int(match[2]) for match in map(_NUMBERED_EXPERT.fullmatch, names) if match is not None]
        self._count = max(numbers) + 1 if numbers else (total or 0) // grid.ep
        spreads_over_tp = arguments.get("moe_tp_extend_ep") and grid.tp > 1
        if spreads_over_tp or (total and self._count * grid.ep != total):
            raise UnsupportedFormatError(
                f"{location} has {total} experts, but not an equal share in each of its {grid.ep} groups of folders; "
                "convert it with the tool that saved it"
            )

    def renamed(self, name: str, value: Any, group: int) -> Iterator[tuple[str, Any]]:
        """A rank's entry under its number among all the experts. One that holds several experts comes in parts."""
        numbered = _NUMBERED_EXPERT.fullmatch(name)
        fused = _FUSED_EXPERTS.fullmatch(name)
        first = group * self._count
        if numbered is not None:
            yield f"{numbered[1]}{first + int(numbered[2])}{numbered[3]}", value
        elif fused is not None and self._count:
            for index, part in enumerate(self._parts(value, is_first_layer=fused[2] == "weight1")):
                yield f"{fused[1]}local_experts.{first + index}.{fused[2]}", part
        elif self._is_spread and is_of_an_expert(name) and "._extra_state" not in name:
            raise UnsupportedFormatError(
                f"{name} in {self._location} belongs to experts, and to which cannot be told from its name; "
                "resume in Megatron, and save once with --ckpt-format torch_dist"
            )
        else:
            yield name, value

    def _parts(self, array: FileArray, is_first_layer: bool) -> Iterator[FileArray]:
        """GroupedMLP's weights have the experts one after another in memory, whatever their shapes suggest."""
        rows, columns = array.shape
        shape = (rows, columns // self._count) if is_first_layer else (rows // self._count, columns)
        flat = flattened(array)
        volume = shape[0] * shape[1]
        if flat is None or volume * self._count != rows * columns:
            raise ValueError(f"a tensor of {list(array.shape)} does not hold {self._count} experts")
        for index in range(self._count):
            yield replace(flat_slice(flat, index * volume, (index + 1) * volume), shape=shape)
