"""The memory and time of one run."""

from collections.abc import Mapping
from dataclasses import dataclass

from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.planner.cost.columns import Columns
from hyperpar.planner.cost.stages import Costs, Hook, Pipeline
from hyperpar.planner.hardware import Catalog, Hardware
from hyperpar.planner.model import Model, Partition
from hyperpar.planner.partition import partitions_of
from hyperpar.planner.run import Run, faults


@dataclass(frozen=True)
class Stage:
    layers: dict[str, int]
    """By module."""
    memory: dict[str, int]
    """Bytes of parameters, gradients, optimizer, activations, logits and buffers."""
    overhead_bytes: int
    micro_batch_seconds: float

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Estimate:
    run: Run
    hardware: Hardware
    stages: tuple[Stage, ...]
    partitions: dict[str, Partition]
    time: dict[str, float]
    """Seconds of compute, communication, bubble and optimizer, which add up to a step."""
    flops: float
    has_experts: bool
    uncosted: dict[str, str]
    """The modules that these figures leave out, and why."""
    prediction_layers: int = 0
    """Of multi-token prediction, on the last stage."""

    @property
    def step_seconds(self) -> float:
        return sum(self.time.values())

    @property
    def peak_bytes(self) -> int:
        """Allocated on the fullest device."""
        return max(stage.peak_bytes for stage in self.stages)

    @property
    def needed_bytes(self) -> int:
        """With the allocator's and the runtime's overhead."""
        return max(stage.peak_bytes + stage.overhead_bytes for stage in self.stages)

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.hardware.capacity_bytes

    @property
    def tokens_per_second(self) -> float:
        return self.run.global_batch * self.run.seq_len / self.step_seconds

    @property
    def mfu(self) -> float:
        """A fraction. Causal attention counts by half, and recomputation not at all."""
        return self.flops / self.step_seconds / (self.run.devices * self.hardware.tflops * 1e12)


def estimate(
    model: Model,
    run: Run,
    hardware: str | Hardware,
    *,
    catalog: Catalog | None = None,
    hooks: Mapping[str, Hook] | None = None,
) -> Estimate:
    """`hooks` replace the cost of a module's layers, by its `model_id` or its name."""
    catalog = catalog or Catalog()
    device = catalog.hardware(hardware) if isinstance(hardware, str) else hardware
    constants = catalog.constants(device, run.runtime)
    if problems := faults(model, run):
        raise InvalidValueError(f"this run is not possible:{bullet_list(problems)}")
    check_hooks(model, hooks)
    pipeline = Pipeline(model, partitions_of(model, run, constants.splits_by_weights), hooks)
    return estimate_of(pipeline, pipeline.costs(Columns.of([run]), device, constants), 0, run, device, hooks)


def check_hooks(model: Model, hooks: Mapping[str, Hook] | None) -> None:
    known = {key for module in model.modules for key in (module.name, module.model_id) if key}
    if unknown := set(hooks or ()) - known:
        raise InvalidValueError(f"no module is called {min(unknown)!r}; a hook's key is one of {sorted(known)}")


def estimate_of(
    pipeline: Pipeline, costs: Costs, row: int, run: Run, hardware: Hardware, hooks: Mapping[str, Hook] | None = None
) -> Estimate:
    modules = pipeline.model.modules
    partitions = {module.name: partition for module, partition in zip(modules, pipeline.partitions, strict=True)}
    stages = tuple(
        Stage(
            {name: sum(chunk[stage] for chunk in partition) for name, partition in partitions.items()},
            {name: round(values[row, stage]) for name, values in costs.memory.items()},
            round(costs.overhead_bytes[row, stage]),
            float(costs.stage_seconds[row, stage]),
        )
        for stage in range(pipeline.stages)
    )
    uncosted = {
        module.name: module.uncosted
        for module in modules
        if module.uncosted and not {module.name, module.model_id} & set(hooks or ())
    }
    has_experts = any(block.routing[0] for block in pipeline.model.distinct_blocks)
    time = {name: float(values[row, 0]) for name, values in costs.time.items()}
    predictors = sum(bool(block.attention) for block in pipeline.model.main.after)
    return Estimate(run, hardware, stages, partitions, time, float(costs.flops[row]), has_experts, uncosted, predictors)
