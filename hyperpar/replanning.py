"""Chooses a layout for whatever world a training script finds itself in."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from hyperpar import planner
from hyperpar.errors import InvalidValueError, MismatchError, PlatformError
from hyperpar.platform import Platform, ProcessGroups, get_platform, init
from hyperpar.platform.launchers import detect_launch
from hyperpar.platform.narrowing import announce, narrowed

_MAX_SIZES_THAT_DO_NOT_FIT = 16
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class Job:
    """This rank's part in the chosen plan."""

    platform: Platform
    plan: planner.Estimate
    groups: ProcessGroups
    """With the axes `pp`, `dp`, `cp` and `tp`."""

    @property
    def run(self) -> planner.Run:
        return self.plan.run

    def micro_batches(self, step: int) -> list[range]:
        """This rank's examples for a step, counted from 0. Every layout gives a step the same examples in all."""
        run = self.run
        replica = self.groups.config.coordinates(self.platform.get_rank())["dp"]
        starts = (
            step * run.global_batch + (turn * run.dp + replica) * run.micro_batch for turn in range(run.micro_batches)
        )
        return [range(start, start + run.micro_batch) for start in starts]


def replan(
    platform: str | Platform,
    model: Any,
    *,
    hardware: str | planner.Hardware,
    global_batch: int,
    seq_len: int,
    kinds: Collection[str] = ("dp",),
    fixed: Mapping[str, Any] | None = None,
    timeout: float = 1800.0,
) -> Job:
    """Plans for as many ranks as a layout can use, joins the job with those, and builds their groups.

    Call it in place of `init`, with one device for each rank. A rank that is left over exits with status 0, and is
    started again at the next restart.

    Args:
        model: A config's path, a `planner.Model`, or a live model.
        kinds: The kinds of parallelism that the script supports, as for `planner.plan`.
        fixed: Likewise, such as `{"micro_batch": 2}`.
    """
    chosen, launch = get_platform(platform), detect_launch()
    if isinstance(model, str | os.PathLike):
        model = planner.read_config(model).model
    described = model if isinstance(model, planner.Model) else planner.describe_model(model)
    rank, world_size = chosen.get_rank(), chosen.get_world_size()
    job = {"global_batch": global_batch, "seq_len": seq_len, "kinds": kinds, "fixed": fixed}
    plan = _best_plan(described, hardware, world_size, job)
    if (size := plan.run.devices) < world_size and not launch.is_scheduler:
        if chosen.membership() is not None or launch.launcher == "msrun":
            raise PlatformError(
                f"a layout can use only {size} of the {world_size} ranks, but the job already counts on them all; "
                "call replan before anything joins it, under hyperpar run or torchrun"
            )
        if rank >= size:
            _log.warning("rank %d is a spare, since a layout can use only %d of the %d ranks", rank, size, world_size)
            raise SystemExit(0)
        announce(narrowed(launch, size))
        chosen.start(narrowed(launch, size), timeout)
    init(chosen, timeout=timeout)
    if len(set(runs := chosen.all_gather_object(repr(plan.run)))) > 1:
        raise MismatchError(f"the ranks chose different plans, {runs[0]} and others; give them the same arguments")
    return Job(chosen, plan, chosen.build_groups(plan.run.group_config()))


def _best_plan(model: planner.Model, hardware: Any, world_size: int, job: dict[str, Any]) -> planner.Estimate:
    catalog, reasons = planner.Catalog(), list[str]()
    for size in range(world_size, 0, -1):
        plans = planner.plan(model, hardware, devices=size, top=1, catalog=catalog, **job)
        if plans.best:
            return plans.best[0]
        if plans.evaluated or (size == 1 and not reasons):
            reasons.append(f"on {size}, {plans.why_none}")
        if len(reasons) == _MAX_SIZES_THAT_DO_NOT_FIT:
            break
    raise InvalidValueError(f"there is no plan for {world_size} ranks or fewer; {reasons[0]}")
