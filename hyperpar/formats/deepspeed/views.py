"""The names under which a DeepSpeed checkpoint is shown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hyperpar.formats.deepspeed.arrays import Tensor
from hyperpar.formats.deepspeed.contents import Contents
from hyperpar.formats.deepspeed.precisions import Precision, precisions
from hyperpar.formats.deepspeed.settings import scaler_values
from hyperpar.formats.deepspeed.tag_files import TagFiles
from hyperpar.formats.deepspeed.training import Training
from hyperpar.formats.optimizers import DEEPSPEED, TORCH
from hyperpar.formats.pytorch.optimizers import add_records, slot_name
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_names import MODEL, OPTIMIZER, SAMPLES, SCHEDULER, STEP, TRAINER
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.state.optimizers.record import MASTER_COPY

NO_CRCS = "some of its files have no CRCs, so a changed value would not be noticed"

# What DeepSpeed writes in every model's file. The rest of the file is the user's `client_state`.
_SHOWN_ELSEWHERE = {"module", "lr_scheduler", "global_steps", "global_samples"}
_LAYOUT = {
    "buffer_names",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "sparse_tensor_module_names",
    "csr_tensor_module_names",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
}
_ALL_BUT_WEIGHTS = "the rest of the run (its optimizer, scheduler and step)"
_UNLESS_NONE = {"optimizer", "data_sampler", "random_ltd"}


def run_reader(
    tag: TagFiles,
    contents: Contents,
    unread: Sequence[str],
    notes: Sequence[str],
    as_lone_file: Callable[[], Reader | None],
) -> TiledReader:
    """Shows the run with its master weights as the model, and offers the other views.

    Args:
        tag: The directory.
        contents: The checkpoint in it.
        unread: What is left out, beside that which the contents list.
        notes: Likewise.
        as_lone_file: Gives the directory's one file of weights under its own names, if it has one.
    """
    location = tag.storage.location
    state = contents.state
    training = contents.training
    step = state.get("global_steps")
    details = {"layout": training.kind, "ranks": state.get("dp_world_size"), "DeepSpeed": state.get("ds_version")}

    def reader(table: TileTable, left_out: Sequence[str], other_views: Callable[[], Sequence[Reader]]) -> TiledReader:
        return TiledReader(
            table,
            format="deepspeed",
            optimizer_conventions=[TORCH, DEEPSPEED],
            unchecked=None if tag.has_checksums else NO_CRCS,
            step=step if type(step) is int else None,
            details={key: value for key, value in details.items() if isinstance(value, str | int)},
            unread=[*unread, *left_out],
            notes=[*notes, *contents.weights.notes],
            other_views=other_views,
        )

    def other_views() -> list[Reader]:
        views: list[Reader] = [
            reader(_run_table(location, contents, other), training.unread, tuple) for other in others
        ]
        for precision in (first, *others):
            views.append(reader(_weights_table(location, contents, precision, ""), [_ALL_BUT_WEIGHTS], tuple))
        lone = as_lone_file()
        return views if lone is None else [*views, lone]

    with as_damage(tag.storage.path(contents.file)):
        first, *others = precisions(contents.weights, training.masters)
        return reader(_run_table(location, contents, first), training.unread, other_views)


def _run_table(location: str, contents: Contents, precision: Precision) -> TileTable:
    training = contents.training
    table = _weights_table(location, contents, precision, f"{MODEL}.")
    if not precision.has_masters:
        for name, master in training.masters.items():
            master.add_to(table, slot_name(MASTER_COPY, name))
        table.make_optional(f"{OPTIMIZER}.{MASTER_COPY}")

    for key, tree in _trees(contents).items():
        add_subtree(table, key, tree, contents.file)
    _add_optimizer(table, training)
    table.make_optional(SCHEDULER)
    table.make_optional(TRAINER)
    counters = {STEP: contents.state.get("global_steps"), SAMPLES: contents.state.get("global_samples")}
    table.add_optional_values({name: count for name, count in counters.items() if type(count) is int})
    table.add_optional_values(scaler_values(training.wrapper))
    table.notes += training.notes
    return table


def _weights_table(location: str, contents: Contents, precision: Precision, prefix: str) -> TileTable:
    weights = contents.weights
    table = TileTable(location)
    table.notes += precision.notes
    for name, tensor in precision.tensors.items():
        tensor.add_to(table, prefix + name)
    for alias, name in weights.ties.items():
        table.add_tie(prefix + alias, prefix + name)
    for name, value in weights.extra_state.items():
        add_subtree(table, prefix + name, value, contents.file)
    return table


def _add_optimizer(table: TileTable, training: Training) -> None:
    keys: dict[str, None] = {}
    for parameter, slots in training.slots.items():
        keys |= dict.fromkeys(slots)
        for key, value in slots.items():
            if isinstance(value, Tensor):
                value.add_to(table, slot_name(key, parameter))
            else:
                table.values[slot_name(key, parameter)] = value
    add_records(table, training.groups, keys)


def _trees(contents: Contents) -> Mapping[str, Any]:
    """What is shown with the structure that it was saved in."""
    state = contents.state
    hidden = _SHOWN_ELSEWHERE | _LAYOUT | {key for key in _UNLESS_NONE if state.get(key) is None}
    if contents.training.is_in_model_file:
        hidden.add("optimizer")
    trees = {
        OPTIMIZER: contents.training.by_position,
        SCHEDULER: state.get("lr_scheduler"),
        TRAINER: {key: value for key, value in state.items() if key not in hidden},
    }
    return {key: tree for key, tree in trees.items() if tree}
