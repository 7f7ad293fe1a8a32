"""Fits a runtime's efficiency constants on some hardware to measured runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from hyperpar.planner.catalog import Catalog
from hyperpar.planner.cost.pipeline import Costs
from hyperpar.planner.hardware import Constants
from hyperpar.planner.tables import Group, Row, grouped

TIME_CONSTANTS = (
    "matmul_efficiency",
    "matmul_half_size",
    "attention_efficiency",
    "expert_efficiency",
    "fp8_speedup",
    "memory_passes",
    "score_passes",
    "logit_passes",
    "optimizer_passes",
    "launch_seconds",
    "pipelined_peer_seconds",
    "zero_slowdown",
    "link_efficiency",
    "network_efficiency",
    "port_scaling",
    "network_latency",
    "congestion",
    "send_seconds",
    "tp_overlap",
    "dp_overlap",
)
MEMORY_CONSTANTS = ("activation_scale", "working_layers", "logit_bytes", "gradient_scratch")
_NOISE = 0.03  # errors beyond this count in proportion, not squared, so that odd runs do not steer the fit
_PULL = 0.04  # towards the starting values, which holds the constants that the runs say little about
_BLIND_PULL = 0.4  # at one sequence length, attention's efficiency could stand in for any cost that falls with width
_CEILINGS = {"efficiency": 1, "overlap": 1, "scaling": 1, "speedup": 2}
_ITERATIONS = 40
_STEP = 1e-3


@dataclass(frozen=True)
class Predictions:
    step_seconds: Any
    peak_bytes: Any
    needed_bytes: Any
    flops: Any


def predict(groups: Sequence[Group], constants: Callable[[Group], Constants]) -> Predictions:
    results = np.zeros((4, sum(len(group.positions) for group in groups)))
    for group in groups:
        costs: Costs = group.pipeline.costs(group.runs, group.hardware, constants(group))
        results[:, group.positions] = (
            costs.step_seconds,
            costs.peak_bytes.max(1),
            costs.needed_bytes.max(1),
            costs.flops,
        )
    return Predictions(*results)


def measured_seconds(rows: Sequence[Row], catalog: Catalog) -> Any:
    """From `step_s`, or else from throughput or MFU; NaN where a row has none."""
    flops = predict(grouped(rows, catalog), lambda group: Constants()).flops
    seconds = []
    for row, work in zip(rows, flops, strict=True):
        run, speed, mfu = row.run, row.measured("tokens_per_s_per_dev"), row.measured("mfu_pct")
        by_speed = speed and run.global_batch * run.seq_len / run.devices / speed
        by_mfu = mfu and work / (run.devices * row.hardware.tflops * 1e10 * mfu)
        seconds.append(row.measured("step_s") or by_speed or by_mfu or np.nan)
    return np.array(seconds)


def calibrate(rows: Sequence[Row], catalog: Catalog, start: Constants) -> dict[str, float]:
    """The constants that the rows move. They share a runtime and a family of hardware."""
    fitted = _fit(rows, catalog, start, TIME_CONSTANTS, "step_seconds", measured_seconds(rows, catalog))
    peaks = np.array([(row.measured("peak_alloc_gib") or np.nan) * 2**30 for row in rows])
    if np.isfinite(peaks).any():
        fitted |= _fit(rows, catalog, start, MEMORY_CONSTANTS, "peak_bytes", peaks)
    else:  # a table may report one rank, which is the fullest only without a pipeline
        reserved = [(row.run.pp == 1 and row.measured("peak_reserved_gib")) or np.nan for row in rows]
        allocated = np.array(reserved) * 2**30 / (1 + start.fragmentation)
        fitted |= _fit(rows, catalog, start, MEMORY_CONSTANTS, "peak_bytes", allocated)
    return fitted | _fit_fragmentation(rows, catalog, with_values(start, fitted))


def with_values(constants: Constants, values: Mapping[str, float]) -> Constants:
    return msgspec.structs.replace(constants, **values)


def _fit(
    rows: Sequence[Row], catalog: Catalog, start: Constants, names: Sequence[str], quantity: str, targets: Any
) -> dict[str, float]:
    """Damped Gauss-Newton on logarithms, with a robust loss."""
    known = np.flatnonzero(np.isfinite(targets))
    names = [name for name in names if getattr(start, name)]
    if not len(known):
        return {}
    groups, first = (
        grouped([rows[at] for at in known.tolist()], catalog),
        np.log([getattr(start, name) for name in names]),
    )
    ceiling = np.log([_CEILINGS.get(name.rpartition("_")[2], np.inf) for name in names])

    is_one_length = len({rows[at].run.seq_len for at in known.tolist()}) == 1
    pull = np.square([_BLIND_PULL if is_one_length and name == "attention_efficiency" else _PULL for name in names])

    def errors(logs: Any) -> Any:
        constants = with_values(start, dict(zip(names, np.exp(logs).tolist(), strict=True)))
        return np.log(getattr(predict(groups, lambda group: constants), quantity) / targets[known])

    def loss(logs: Any, found: Any) -> float:
        return float((2 * _NOISE * np.hypot(found, _NOISE)).sum() + pull @ np.square(logs - first))

    logs, found, damping = first, errors(first), 1e-2
    for _ in range(_ITERATIONS):
        slopes = np.stack([(found - errors(logs - _STEP * axis)) / _STEP for axis in np.eye(len(names))], axis=1)
        weighted = slopes.T * _NOISE / np.hypot(found, _NOISE)
        gradient = weighted @ found + pull * (logs - first)
        is_free = ~((logs >= ceiling) & (gradient < 0))
        curvature = weighted @ slopes * np.outer(is_free, is_free)
        for _ in range(8):
            move = np.linalg.solve(curvature + np.diag(pull + damping), gradient * is_free)
            trial = np.minimum(logs - np.clip(move, -1, 1), ceiling)
            if loss(trial, trial_errors := errors(trial)) < loss(logs, found) * (1 - 1e-6):
                logs, found, damping = trial, trial_errors, damping / 4
                break
            damping *= 6
        else:
            break
    moved = zip(names, logs, first, strict=True)
    return {name: float(f"{np.exp(value):.4g}") for name, value, old in moved if abs(value - old) > 1e-3}


def _fit_fragmentation(rows: Sequence[Row], catalog: Catalog, constants: Constants) -> dict[str, float]:
    """The allowance that best tells the runs that ran out of memory from those that did not."""
    ran_out = np.array([row.cells.text("status", default="").lower() == "oom" for row in rows])
    if not ran_out.any() or ran_out.all():
        return {}
    peaks = predict(grouped(rows, catalog), lambda group: constants).peak_bytes
    room = np.array([row.hardware.capacity_bytes for row in rows]) - constants.reserved_gib * 2**30
    allowances = np.arange(0, 0.5, 0.005)
    wrong = ((peaks * (1 + allowances[:, None]) > room) != ran_out).sum(1)
    return {"fragmentation": round(float(np.median(allowances[wrong == wrong.min()])), 3)}


def fitted_toml(runtime: str, family: str, values: Mapping[str, float]) -> str:
    quoted = ".".join(msgspec.json.encode(part).decode() for part in (runtime, family))
    return f"[fitted.{quoted}]\n" + "".join(f"{name} = {value}\n" for name, value in values.items())
