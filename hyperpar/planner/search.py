"""Ranks every legal way to train a model on some devices."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, isqrt
from typing import Any

import numpy as np
from msgspec.structs import replace as with_fields

from hyperpar.errors import InvalidValueError
from hyperpar.planner.cost.columns import ALL_LAYERS, Columns
from hyperpar.planner.cost.stages import Hook, Pipeline
from hyperpar.planner.estimating import Estimate, check_hooks, estimate
from hyperpar.planner.hardware import Catalog, Constants, Hardware
from hyperpar.planner.model import Model, Partition
from hyperpar.planner.partition import partitions_of
from hyperpar.planner.run import END_STAGES, MAX_DEVICES, MAX_STAGES, Run, checked_run

KINDS = ("dp", "zero1", "zero2", "fsdp", "tp", "pp", "vpp", "cp", "ep", "recompute")
_ZERO_STAGES = {"dp": 0, "zero1": 1, "zero2": 2, "fsdp": 3}
_SEARCHED = ("dp", "tp", "cp", "ep", "etp", "micro_batch", "zero")
_MAX_CHUNKS = 8
_MAX_MICRO_BATCH = 256


@dataclass(frozen=True)
class Plans:
    best: tuple[Estimate, ...]
    """Those that fit, fastest first: the best options for each set of parallel sizes."""
    evaluated: int
    fitting: int
    why_none: str | None = None


def plan(
    model: Model,
    hardware: str | Hardware,
    *,
    devices: int,
    global_batch: int,
    seq_len: int,
    kinds: Collection[str] = KINDS,
    fixed: Mapping[str, Any] | None = None,
    top: int = 10,
    catalog: Catalog | None = None,
    hooks: Mapping[str, Hook] | None = None,
) -> Plans:
    """`kinds` are what may be used, among `KINDS`. `fixed` holds any of a `Run`'s fields to one value."""
    catalog, fixed = catalog or Catalog(), dict(fixed or {})
    device = catalog.hardware(hardware) if isinstance(hardware, str) else hardware
    if unknown := set(kinds) - set(KINDS):
        raise InvalidValueError(f"{min(unknown)!r} is no kind of parallelism; the kinds are: {', '.join(KINDS)}")
    if not 1 <= devices <= MAX_DEVICES:
        raise InvalidValueError(f"expected 1 to {MAX_DEVICES} devices, found {devices}")
    check_hooks(model, hooks)
    if isinstance(fixed.get("partition"), list | tuple):
        fixed.setdefault("pp", len(fixed["partition"]))
    base = checked_run({"runtime": device.runtime} | fixed | {"global_batch": global_batch, "seq_len": seq_len})
    search = _Search(model, base, devices, set(kinds), fixed, device, catalog.constants(device, base.runtime), hooks)
    ranked, smallest, evaluated, fitting = [], [], 0, 0
    for run, pipeline, runs in search.groups():
        costs = pipeline.costs(runs, device, search.constants)
        needed, seconds = costs.needed_bytes.max(1), costs.step_seconds
        fits = np.flatnonzero(needed <= device.capacity_bytes)
        evaluated, fitting = evaluated + len(needed), fitting + len(fits)
        smallest.append((needed.min(), _run_at(run, runs, int(needed.argmin()))))
        order = fits[np.lexsort((needed[fits], seconds[fits]))]
        sizes = np.hstack([runs.tp, runs.cp, runs.ep])[order]
        firsts = order[np.sort(np.unique(sizes, axis=0, return_index=True)[1])[:top]]
        ranked += [(seconds[row], _run_at(run, runs, row)) for row in firsts]
    by_sizes: dict[tuple[int, ...], Run] = {}
    for _, run in sorted(ranked, key=lambda pair: pair[0]):
        by_sizes.setdefault((run.tp, run.cp, run.ep, run.pp), run)
    best = tuple(estimate(model, run, device, catalog=catalog, hooks=hooks) for run in list(by_sizes.values())[:top])
    if best:
        return Plans(best, evaluated, fitting)
    if not smallest:
        return Plans((), 0, 0, search.why_none_is_legal())
    closest = estimate(model, min(smallest, key=lambda pair: pair[0])[1], device, catalog=catalog, hooks=hooks)
    return Plans((), evaluated, 0, _why_none_fits(closest))


@dataclass
class _Search:
    model: Model
    base: Run
    devices: int
    kinds: set[str]
    fixed: dict[str, Any]
    hardware: Hardware
    constants: Constants
    hooks: Mapping[str, Hook] | None

    def groups(self) -> Iterator[tuple[Run, Pipeline, Columns]]:
        """The candidates that share a pipeline."""
        layers = len(self.model.main.layers)
        for pp in self._sizes("pp", self.devices, min(layers, MAX_STAGES)):
            options = np.array(list(self._options(pp)), float).reshape(-1, len(_SEARCHED))
            table = dict(zip(_SEARCHED, options.T[:, :, None], strict=True))
            runs = Columns.of([with_fields(self.base, pp=pp)]).take(np.zeros(len(options), int))
            runs = replace(runs, **table, dp_shard=table["dp"] * table["cp"])
            for vpp in self._chunks(pp, layers):
                usable = runs if vpp == 1 else runs.take(runs.micro_batches[:, 0] % pp == 0)
                splits: dict[tuple[Partition, ...], Run] = {}
                for style in [self.base.partition] if self.base.partition else ["even", "balanced"]:
                    run = with_fields(self.base, pp=pp, vpp=vpp, partition=style)
                    splits.setdefault(tuple(partitions_of(self.model, run)), run)
                for partitions, run in splits.items() if len(usable.dp) else ():
                    pipeline = Pipeline(self.model, partitions, self.hooks)
                    yield run, pipeline, self._with_recomputation(pipeline, usable)

    def _sizes(self, name: str, whole: int, most: int = MAX_DEVICES) -> list[int]:
        if name in self.fixed:
            return [self.fixed[name]] if whole % self.fixed[name] == 0 else []
        return [size for size in _divisors(whole) if size <= most] if name in self.kinds or name not in KINDS else [1]

    def _chunks(self, pp: int, layers: int) -> list[int]:
        """Chunks of unequal sizes are tried only when asked for."""
        if (vpp := self.fixed.get("vpp", 1)) > 1:
            return [vpp] if pp > 1 and pp * vpp <= layers + END_STAGES else []
        return self._sizes("vpp", layers // pp if pp > 1 and not layers % pp else 1, _MAX_CHUNKS)

    def _options(self, pp: int) -> Iterator[tuple[int, ...]]:
        heads, experts, expert_size = self._divisible()
        batch, length = self.base.global_batch, self.base.seq_len
        stages = (
            [self.fixed["zero"]]
            if "zero" in self.fixed
            else [_ZERO_STAGES[kind] for kind in _ZERO_STAGES if kind in self.kinds]
        )
        for tp in self._sizes("tp", gcd(heads, self.devices // pp)):
            for cp in self._sizes("cp", gcd(self.devices // pp // tp, length // 2 if length % 2 == 0 else 1)):
                dp = self.devices // (pp * tp * cp)
                if batch % dp or dp != self.fixed.get("dp", dp) or (dp > 1 and not stages):
                    continue
                if tp > 1 and self.base.sequence_parallel and length // cp % tp:
                    continue
                zeros = [zero for zero in stages if pp == 1 or zero < 2 or "zero" in self.fixed] if stages else [0]
                etps = [
                    size for size in self._sizes("etp", gcd(tp, expert_size)) if size in (1, tp) or "etp" in self.fixed
                ]
                micro_batches = self._sizes("micro_batch", batch // dp, _MAX_MICRO_BATCH)
                # A tree of groups needs ep to divide dp, so experts spread over cp and tp only when asked to.
                eps = self._sizes("ep", experts if "ep" in self.fixed else gcd(dp, experts))
                for ep, etp, *rest in product(eps, etps, micro_batches, zeros[: None if dp * cp > 1 else 1]):
                    if dp * cp * tp % (ep * etp) == 0:
                        yield dp, tp, cp, ep, etp, *rest

    def _divisible(self) -> tuple[int, int, int]:
        """What tp, ep and etp must divide."""
        blocks = self.model.distinct_blocks
        heads = gcd(*(count for block in blocks for own in block.attention for count in (own.heads, own.kv_heads)))
        layers = [block for module in self.model.modules for block in set(module.layers)]
        cut = [weight for block in layers for weight in block.weights if weight.split is not None]
        dense, routed = (
            [weight.inputs if weight.split else weight.outputs for weight in cut if bool(weight.experts) == kind]
            for kind in (0, 1)
        )
        return gcd(heads, *dense) or 1, gcd(*(block.routing[0] for block in blocks)) or 1, gcd(*routed) or 1

    def _with_recomputation(self, pipeline: Pipeline, runs: Columns) -> Columns:
        """Each candidate with none, selective, full, and the fewest recomputed layers that would make it fit."""
        if "recompute" in self.fixed or "recompute" not in self.kinds:
            return runs
        count, ones = len(runs.dp), np.ones_like(runs.dp)
        needed = [
            pipeline.costs(replace(runs, recompute_layers=layers * ones), self.hardware, self.constants).needed_bytes
            for layers in (1, ALL_LAYERS)
        ]
        layers = np.max([np.sum(partition, axis=0) for partition in pipeline.partitions], axis=0)
        saved = np.maximum(1, needed[0] - needed[1]) / np.maximum(1, layers - 1)
        fewest = 1 + np.ceil(np.maximum(0, needed[0] - self.hardware.capacity_bytes) / saved).max(1, keepdims=True)
        fewest = np.minimum(np.ceil(fewest / pipeline.chunks) * pipeline.chunks, ALL_LAYERS)
        return replace(
            runs.take(np.tile(np.arange(count), 4)),
            is_selective=np.vstack([0 * ones, ones, 0 * ones, 0 * ones]),
            recompute_layers=np.vstack([0 * ones, 0 * ones, ALL_LAYERS * ones, fewest]),
        )

    def why_none_is_legal(self) -> str:
        held = "".join(
            f", {key} is fixed at {value}" for key, value in self.fixed.items() if key in (*_SEARCHED, "pp", "vpp")
        )
        return (
            f"no layout is legal: dp x tp x pp x cp must make {self.devices} devices, where dp divides the "
            f"global batch {self.base.global_batch}, tp divides {self._divisible()[0]} (the heads and widths), "
            f"pp is at most {len(self.model.main.layers)} (the layers), 2 x cp divides {self.base.seq_len}, "
            f"ep divides the experts, and with vpp, pp divides the number of micro-batches{held}"
        )


def _run_at(run: Run, runs: Columns, row: int) -> Run:
    sizes = {name: int(getattr(runs, name)[row, 0]) for name in _SEARCHED}
    layers = int(runs.recompute_layers[row].max())
    if isinstance(run.recompute_layers, tuple):
        return with_fields(run, **sizes)
    recompute = "full" if layers else "selective" if runs.is_selective[row, 0] else "none"
    return with_fields(run, **sizes, recompute=recompute, recompute_layers=layers if 0 < layers < ALL_LAYERS else None)


def _why_none_fits(closest: Estimate) -> str:
    run, stage = closest.run, max(closest.stages, key=lambda stage: stage.peak_bytes)
    part = max(stage.memory, key=stage.memory.__getitem__)
    remedy = "shorter sequences" if part in ("activations", "logits") else "a smaller model"
    return (
        f"no plan fits: the smallest (dp {run.dp}, tp {run.tp}, pp {run.pp}, cp {run.cp}, ZeRO {run.zero}, recompute "
        f"{run.recompute}) needs {closest.needed_bytes / 2**30:.1f} GiB of memory on a device that has "
        f"{closest.hardware.memory_gib:g}, with {stage.memory[part] / 2**30:.1f} GiB of {part}. "
        f"Use more devices, or {remedy}"
    )


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
