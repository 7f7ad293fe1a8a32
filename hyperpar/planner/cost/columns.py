"""Runs side by side. They share a model and a pipeline; everything else is a column, of shape (runs, 1)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.planner.run import Run

Column = Any
ALL_LAYERS = 1 << 30


@dataclass(frozen=True)
class Columns:
    seq_len: Column
    global_batch: Column
    micro_batch: Column
    dp: Column
    tp: Column
    cp: Column
    ep: Column
    etp: Column
    zero: Column
    dp_shard: Column
    sequence_parallel: Column
    flash_attention: Column
    tp_overlap: Column
    is_gpipe: Column
    is_selective: Column
    is_fp8: Column
    element_bytes: Column
    recompute_layers: Column
    """Of shape (runs, stages), or a column."""

    @staticmethod
    def of(runs: Sequence[Run]) -> "Columns":
        derived = {
            "dp_shard": [run.dp_shard or run.dp * run.cp for run in runs],
            "is_gpipe": [run.schedule == "gpipe" for run in runs],
            "is_selective": [run.recompute == "selective" for run in runs],
            "is_fp8": [run.dtype == "fp8" for run in runs],
            "element_bytes": [4 if run.dtype == "fp32" else 2 for run in runs],
            "recompute_layers": list(map(_recomputed, runs)),
        }
        lists = {
            field.name: derived.get(field.name) or [getattr(run, field.name) for run in runs]
            for field in fields(Columns)
        }
        return Columns(**{name: np.array(values, float).reshape(len(runs), -1) for name, values in lists.items()})

    def take(self, rows: Any) -> "Columns":
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    @property
    def micro_batches(self) -> Column:
        return np.ceil(self.global_batch / (self.dp * self.micro_batch))

    @property
    def residual_split(self) -> Column:
        return np.where(self.sequence_parallel, self.tp, 1)

    @property
    def expert_shard(self) -> Column:
        return np.maximum(1, self.dp_shard * self.tp / (self.ep * self.etp))


def _recomputed(run: Run) -> list[int]:
    layers = 0 if run.recompute != "full" else ALL_LAYERS if run.recompute_layers is None else run.recompute_layers
    if isinstance(layers, tuple) and len(layers) != run.pp:
        raise InvalidValueError(f"recompute_layers {list(layers)} needs one number for each of {run.pp} stages")
    return list(layers) if isinstance(layers, tuple) else [layers] * run.pp
