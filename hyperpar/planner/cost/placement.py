"""Which of a module's blocks each pipeline stage holds."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hyperpar.planner.cost.blocks import Hook
from hyperpar.planner.model import Block, Model, Module, Partition, needs_backward_pass
from hyperpar.planner.partition import occupied_virtual_stages, stage_sizes, virtual_stage_sizes


class PlacedBlock(NamedTuple):
    """A block, and an array of how many like it each stage has. Equal layers are costed only once."""

    block: Block
    count_by_stage: Any
    is_layer: bool


class PlacedModule(NamedTuple):
    """A module on a pipeline, with all that the formulas need to know of it."""

    module: Module
    blocks: list[PlacedBlock]
    layers_by_stage: Any
    has_backward_pass: bool
    hook: Hook | None


def place_module(model: Model, module: Module, partition: Partition, hook: Hook | None) -> PlacedModule:
    """Puts a module's layers where its partition says, and its other blocks at the two ends."""
    stage_count = len(partition[0])
    stages = np.arange(stage_count)
    first_stage, last_stage = _end_stages(model, module, partition)

    blocks = _place_layers(module, partition)
    for block in module.before:
        blocks.append(PlacedBlock(block, stages == first_stage, is_layer=False))
    for block in module.after:
        # A tied head on another stage than the embedding needs its own copy of the matrix.
        own_block = block if first_stage == last_stage else _untied(block)
        blocks.append(PlacedBlock(own_block, stages == last_stage, is_layer=False))

    layers_by_stage = np.array(stage_sizes(partition))
    return PlacedModule(module, blocks, layers_by_stage, needs_backward_pass(model, module), hook)


def _end_stages(model: Model, module: Module, partition: Partition) -> tuple[int, int]:
    """Returns the stage of the blocks before the module's layers, and the stage of those after them."""
    stage_count = len(partition[0])
    virtual_stages = occupied_virtual_stages(partition) or [0]
    first_stage = virtual_stages[0] % stage_count
    last_stage = virtual_stages[-1] % stage_count

    # The loss is on the pipeline's last stage, and a lone module's embedding on its first, even if they have no layers.
    if module is model.main:
        last_stage = stage_count - 1
        if len(model.modules) == 1:
            first_stage = 0
    return first_stage, last_stage


def _place_layers(module: Module, partition: Partition) -> list[PlacedBlock]:
    stage_count = len(partition[0])
    stage_of_each_layer = []
    for virtual_stage, layer_count in enumerate(virtual_stage_sizes(partition)):
        stage_of_each_layer += [virtual_stage % stage_count] * layer_count

    counts: dict[Block, Any] = defaultdict(lambda: np.zeros(stage_count))
    for block, stage in zip(module.layers, stage_of_each_layer, strict=True):
        counts[block][stage] += 1
    return [PlacedBlock(block, count_by_stage, is_layer=True) for block, count_by_stage in counts.items()]


def _untied(block: Block) -> Block:
    weights = tuple(weight._replace(is_tied=False) for weight in block.weights)
    return replace(block, weights=weights)
