"""Places a model's layers on pipeline stages and virtual chunks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Block, Model, Module, Partition
from hyperpar.planner.run import Run


def partitions_of(model: Model, run: Run, by_weights: bool = False) -> list[Partition]:
    """One for each module. `by_weights` is for runtimes that split by parameter count unless told otherwise."""
    if run.partition == "balanced" and run.vpp == 1:
        return balanced(model, run.pp, run.seq_len)
    uses_own = run.partition is None and run.pp > 1 and any(module.partition for module in model.modules)
    partitions, slot = [], 0
    for module in model.modules:
        if uses_own and module.partition:
            partition = _checked(module, module.partition, run)
        elif module is model.main and isinstance(run.partition, tuple):
            partition = _checked(module, (run.partition,), run)
        elif module is model.main and not uses_own:
            is_weighed = by_weights and run.partition is None
            partition = _chunked((_by_weights if is_weighed else _even)(module, run.pp), run.vpp)
        else:  # whole, where the module before it ends
            partition = _rows([len(module.layers) * (at == slot) for at in range(run.pp * run.vpp)], run.pp)
        slot = max(occupied(partition), default=slot)
        partitions.append(partition)
    return partitions


def occupied(partition: Partition) -> list[int]:
    """The slots that hold layers, numbered in the order that data flows through them."""
    return [slot for slot, count in enumerate(count for chunk in partition for count in chunk) if count]


def offsets(partition: Partition) -> Partition:
    """Each slot's layers less the even share, as MindFormers states a partition."""
    share = max(1, sum(map(sum, partition)) // len(partition[0]) // len(partition))
    return tuple(tuple(count - share for count in chunk) for chunk in partition)


def balanced(model: Model, stages: int, seq_len: int) -> list[Partition]:
    """The split that gives the slowest stage the least arithmetic. A projector stays with what comes before it."""
    costs: list[float] = []
    owners: list[list[int]] = []
    for number, module in enumerate(model.modules):
        length, passes = module.seq_len or seq_len, 1 + module_needs_backward(model, module) + (not module.frozen)
        own = [passes * length * _work(block, length) for block in module.blocks]
        first, last = len(module.before), len(module.before) + len(module.layers)
        for index in range(first, last):
            cost = own[index] + sum(own[:first]) * (index == first) + sum(own[last:]) * (index == last - 1)
            if module.role == "projector" and costs:
                costs[-1] += cost
                owners[-1].append(number)
            else:
                costs.append(cost)
                owners.append([number])
    counts = [[0] * stages for _ in model.modules]
    for stage, numbers in zip(_least_maximum(costs, stages), owners, strict=True):
        for number in numbers:
            counts[number][stage] += 1
    return [(tuple(row),) for row in counts]


def module_needs_backward(model: Model, module: Module) -> bool:
    """Whether it is trained, or gradients must pass through it to something that is."""
    position = next(at for at, other in enumerate(model.modules) if other is module)
    upstream = {
        "encoder": (),
        "projector": model.modules[max(0, position - 1) : position],
        "main": model.modules[:position],
    }
    return not all(other.frozen for other in (module, *upstream[module.role]))


def _work(block: Block, seq_len: int) -> float:
    scores = sum(
        heads.heads * heads.key_size * (heads.context or seq_len) * (2 - heads.causal) for heads in block.attention
    )
    return sum(weight.uses * weight.outputs * weight.inputs for weight in block.weights) + scores


def _least_maximum(costs: Sequence[float], stages: int) -> list[int]:
    """Each item's stage. Later stages fill first, since earlier ones keep more activations."""

    def assign(limit: float) -> list[int]:
        stage, load, result = stages - 1, 0.0, list[int]()
        for index in reversed(range(len(costs))):
            if result and (load + costs[index] > limit or index < stage):
                stage, load = stage - 1, 0.0
            load += costs[index]
            result.append(stage)
        return result[::-1]

    low, high = max(costs), sum(costs) * 1.001
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (low, middle) if assign(middle)[0] >= 0 else (middle, high)
    return assign(high)


def _even(module: Module, stages: int) -> list[int]:
    """The last stage has the head and the first the most activations, so spare layers go between them first."""
    share, spare = divmod(len(module.layers), stages)
    favoured = [*range(1, stages - 1), 0][:spare]
    return [share + (stage in favoured) for stage in range(stages)]


def _by_weights(module: Module, stages: int) -> list[int]:
    sizes = [_work(block, 0) for block in (*module.layers, *module.after)]
    starts = np.array([0, *accumulate(sizes)][: len(module.layers)])
    own = np.minimum((starts * stages / max(1, sum(sizes))).astype(int), np.arange(len(starts)))
    return list(np.bincount(own, minlength=stages).tolist())


def _checked(module: Module, partition: Partition, run: Run) -> Partition:
    remedy = "correct it, or pass --partition even or --partition balanced"
    shown = [list(chunk) for chunk in partition] if len(partition) > 1 else list(partition[0])
    if any(len(chunk) != run.pp for chunk in partition) or len(partition) not in (1, run.vpp):
        raise InvalidValueError(f"{module.name}'s partition {shown} is not for pp {run.pp} and vpp {run.vpp}; {remedy}")
    if (total := sum(map(sum, partition))) != len(module.layers):
        raise InvalidValueError(
            f"{module.name}'s partition {shown} has {total} of its {len(module.layers)} layers; {remedy}"
        )
    if len(partition) == run.vpp:
        return partition
    return _chunked(partition[0], run.vpp)


def _chunked(stages: Sequence[int], chunks: int) -> Partition:
    return tuple(tuple(count // chunks + (chunk < count % chunks) for count in stages) for chunk in range(chunks))


def _rows(slots: Sequence[int], stages: int) -> Partition:
    return tuple(tuple(slots[start : start + stages]) for start in range(0, len(slots), stages))
