"""Many runs side by side, so that a formula costs them all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from hyperpar.errors import InvalidValueError
from hyperpar.planner.run import Run

Column = Any
"""An array of shape (runs, 1), or one number for all runs."""

ByStage = Any
"""An array of shape (runs, stages)."""

ALL_LAYERS = 1 << 30
"""As a number of layers to recompute, this is more than any stage has."""

FP32_BYTES = 4


@dataclass(frozen=True)
class Columns:
    """Runs that share a model and a pipeline. Each field has a row for each run, and means what it does in `Run`."""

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
    """The bytes of one element of an activation."""
    recompute_layers: ByStage
    """How many layers each stage recomputes in full. A column stands for the same number on every stage."""

    @staticmethod
    def of(runs: Sequence[Run]) -> "Columns":
        """Puts runs side by side. They must have the same number of stages."""

        def column(values: list[Any]) -> Column:
            return np.array(values, float).reshape(len(runs), -1)

        return Columns(
            seq_len=column([run.seq_len for run in runs]),
            global_batch=column([run.global_batch for run in runs]),
            micro_batch=column([run.micro_batch for run in runs]),
            dp=column([run.dp for run in runs]),
            tp=column([run.tp for run in runs]),
            cp=column([run.cp for run in runs]),
            ep=column([run.ep for run in runs]),
            etp=column([run.etp for run in runs]),
            zero=column([run.zero for run in runs]),
            dp_shard=column([run.dp_shard or run.dp * run.cp for run in runs]),
            sequence_parallel=column([run.sequence_parallel for run in runs]),
            flash_attention=column([run.flash_attention for run in runs]),
            tp_overlap=column([run.tp_overlap for run in runs]),
            is_gpipe=column([run.schedule == "gpipe" for run in runs]),
            is_selective=column([run.recompute == "selective" for run in runs]),
            is_fp8=column([run.dtype == "fp8" for run in runs]),
            element_bytes=column([FP32_BYTES if run.dtype == "fp32" else 2 for run in runs]),
            recompute_layers=column([_recomputed_layers_by_stage(run) for run in runs]),
        )

    def take(self, rows: Any) -> "Columns":
        """Returns the runs that an array of row numbers, or a mask, selects."""
        selected = {field.name: getattr(self, field.name)[rows] for field in fields(self)}
        return Columns(**selected)

    @property
    def run_count(self) -> int:
        """The number of rows."""
        return len(self.dp)

    @property
    def is_fp32(self) -> Column:
        """Whether a run trains in full precision."""
        return self.element_bytes == FP32_BYTES

    @property
    def micro_batches(self) -> Column:
        """The number of micro-batches that each data-parallel replica takes in one step."""
        return np.ceil(self.global_batch / (self.dp * self.micro_batch))

    @property
    def residual_split(self) -> Column:
        """How many ranks split the hidden state between one matmul and the next."""
        return np.where(self.sequence_parallel, self.tp, 1)

    @property
    def expert_shard(self) -> Column:
        """How many ranks share one copy of an expert's sharded state. It is for experts what `dp_shard` is."""
        return np.maximum(1, self.dp_shard * self.tp / (self.ep * self.etp))


def _recomputed_layers_by_stage(run: Run) -> list[int]:
    if run.recompute != "full":
        return [0] * run.pp
    if run.recompute_layers is None:
        return [ALL_LAYERS] * run.pp
    if not isinstance(run.recompute_layers, tuple):
        return [run.recompute_layers] * run.pp

    layer_counts = list(run.recompute_layers)
    if len(layer_counts) != run.pp:
        raise InvalidValueError(f"recompute_layers {layer_counts} needs one number for each of {run.pp} stages")
    return layer_counts
