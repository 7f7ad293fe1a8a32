"""What every form of Megatron's checkpoint records beside its tensors: the iteration, `args`, and the groups."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from hyperpar.formats import run_names
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.optimizers import add_records, slot_name
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.small_reads import plain_number
from hyperpar.formats.tiles import TileTable
from hyperpar.formats.trackers import step_in_name
from hyperpar.state.optimizers.record import MASTER_COPY, STEP

FORMAT = "megatron"
STEP_PREFIX = "iter_"
EXTRA_STATE = "_extra_state"
GENERATORS = "rng_state (the ranks' random generators)"

Group = Mapping[str, Any]

_SCHEDULER_KEYS = ("opt_param_scheduler", "lr_scheduler")
# Megatron's own scheduler reads these from a group. They mean nothing to an optimizer.
_NO_SETTINGS = {
    *("params", STEP, "wd_mult", "lr_mult", "max_lr", "min_lr"),
    *("is_expert_parallel", "is_decoupled_lr", "default_config"),
}


def arguments_of(common: Mapping[str, Any]) -> Mapping[str, Any]:
    """The run's command-line arguments. There are none if a converter wrote the checkpoint without them."""
    arguments = common.get("args")
    if isinstance(arguments, Inert):
        return arguments.attributes
    return arguments if isinstance(arguments, dict) else {}


def step_of(common: Mapping[str, Any], location: str) -> int | None:
    """A release holds weights to start from, so it has no step, whatever iteration it was made of."""
    if location.rstrip("/").endswith("/release"):
        return None
    iteration = common.get("iteration")
    return iteration if type(iteration) is int else step_in_name(location, STEP_PREFIX)


def add_progress(table: TileTable, common: Mapping[str, Any], step: int | None, file: str) -> None:
    """Adds everything but the model and the optimizer, as optional. The caller has taken the model out of `common`."""
    samples = arguments_of(common).get("consumed_train_samples")
    counts = {run_names.STEP: step, run_names.SAMPLES: samples}
    table.add_optional_values({name: count for name, count in counts.items() if type(count) is int})
    for key, value in common.items():
        if key == "rng_state":
            table.unread.append(GENERATORS)
        elif key not in ("optimizer", "iteration") and value is not None:
            name = run_names.SCHEDULER if key in _SCHEDULER_KEYS else f"{run_names.TRAINER}.{key}"
            add_subtree(table, name, value, file)
    scalers = [saved["grad_scaler"] for saved in chained(common.get("optimizer")) if "grad_scaler" in saved]
    if scalers:
        add_subtree(table, run_names.SCALER, scalers[0], file)
    for key in run_names.SCHEDULER, run_names.SCALER, run_names.TRAINER:
        table.make_optional(key)


def chained(saved: Any) -> list[Mapping[str, Any]]:
    """The state of each optimizer. Experts have one of their own."""
    if isinstance(saved, dict) and saved and all(type(key) is int for key in saved):
        saved = list(saved.values())
    return [item for item in (saved if isinstance(saved, list) else [saved]) if isinstance(item, dict)]


def torch_state(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """The PyTorch optimizer's own part, which mixed precision and the distributed optimizer wrap."""
    inner = saved.get("optimizer")
    return inner if isinstance(inner, dict) else saved


def settings_of(group: Group) -> dict[str, Any]:
    return {key: plain_number(value) for key, value in group.items() if key not in _NO_SETTINGS}


def update_count(optimizers: Iterable[Mapping[str, Any]]) -> int | None:
    """Adam's count, which lags behind the iteration if updates were skipped. Each kind of Adam keeps it elsewhere."""
    for state in map(torch_state, optimizers):
        slots = state.get("state") or {}
        counts = [slots.get("common_step"), *(group.get(STEP) for group in state.get("param_groups", ()))]
        counts += [entries.get(STEP) for entries in slots.values() if isinstance(entries, dict)]
        count = next((count for count in counts if count is not None), None)
        if count is not None:
            return int(plain_number(count))
    return None


def shared_group(table: TileTable, optimizers: Iterable[Mapping[str, Any]], parameters: Sequence[str]) -> Group:
    """One group with the settings that all have in common, for a checkpoint that does not say who is in which."""
    groups = [settings_of(group) for saved in optimizers for group in torch_state(saved).get("param_groups", ())]
    first = groups[0] if groups else {}
    shared = {key: value for key, value in first.items() if all(group.get(key) == value for group in groups)}
    differing = [key for key in first if key not in shared]
    if differing:
        table.notes.append(
            f"the optimizer's groups differ in {', '.join(differing)}, and Megatron has not recorded which parameters "
            "are in which; set that in the program"
        )
    return shared | {"params": parameters}


def complete_optimizer(
    table: TileTable, groups: Sequence[Group], keys: Collection[str], count: int | None, step: int | None
) -> None:
    """Adds the counts and the records, given the groups with their parameters' names, and the keys of the slots."""
    has_count = "exp_avg" in keys
    if has_count and count is None:
        count = step or 0
        table.notes.append(f"the optimizer's number of updates is not stored, so it is taken to be {count}")
    if has_count:
        table.values |= {slot_name(STEP, parameter): count for group in groups for parameter in group["params"]}
    add_records(table, groups, sorted({*keys, STEP} - {MASTER_COPY}))
    table.make_optional(f"{run_names.OPTIMIZER}.{MASTER_COPY}")
