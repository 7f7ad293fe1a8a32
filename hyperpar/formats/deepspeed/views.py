"""The names under which a DeepSpeed checkpoint is shown."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.deepspeed.arrays import Tensor
from hyperpar.formats.deepspeed.contents import Contents
from hyperpar.formats.deepspeed.precisions import Precision, precisions
from hyperpar.formats.deepspeed.settings import scaler_values
from hyperpar.formats.deepspeed.tag_files import TagFiles
from hyperpar.formats.deepspeed.training import Training, named_group
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.lightning_state import GLOBAL_STEP, SCHEDULERS, VERSION, one_or_several, position
from hyperpar.formats.optimizers import DEEPSPEED, TORCH
from hyperpar.formats.pytorch.exports.source_view import SOURCE_KEY, with_source_view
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
_BOOKKEEPING = {"skipped_steps", "dp_world_size", "mp_world_size", "ds_config", "ds_version"}
# What torch.compile, activation checkpointing and Lightning before 2.1 put in a parameter's name.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_forward_module"}
_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_ALL_BUT_WEIGHTS = "the rest of the run (its optimizer, scheduler and step)"
_UNLESS_NONE = {"optimizer", "data_sampler", "random_ltd"}
ENGINE_KEYS = _SHOWN_ELSEWHERE | _LAYOUT | _UNLESS_NONE
"""The keys of the model's file that a `client_state` cannot have."""


class RunReader(TiledReader):
    """Its search for damage goes on to what the view does not show.

    Attributes:
        main_view: This reader, unless hyperpar exported the checkpoint, and so can show its source's names too.
    """

    def __init__(self, table: TileTable, find_more_damage: Callable[[], Iterator[str]], **fields: Any) -> None:
        super().__init__(table, **fields)
        self._find_more_damage = find_more_damage
        self.main_view: Reader = self

    def find_damage(self) -> Iterator[str]:
        return chain(super().find_damage(), self._find_more_damage())


def run_reader(
    tag: TagFiles,
    contents: Contents,
    unread: Sequence[str],
    notes: Sequence[str],
    as_lone_file: Callable[[], Reader | None],
) -> RunReader:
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
    step = state.get(GLOBAL_STEP if VERSION in state else "global_steps")
    details = {"layout": training.kind, "ranks": state.get("dp_world_size"), "DeepSpeed": state.get("ds_version")}

    def reader(table: TileTable, left_out: Sequence[str], other_views: Callable[[], Sequence[Reader]]) -> RunReader:
        return RunReader(
            table,
            partial(_faults_in_copies, tag, contents),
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
        for precision in [first, *(other for other in others if other.slot_dtype is None)]:
            views.append(reader(_weights_table(location, contents, precision, ""), [_ALL_BUT_WEIGHTS], tuple))
        lone = as_lone_file()
        return views if lone is None else [*views, lone]

    with as_damage(tag.storage.path(contents.file)):
        first, *others = precisions(contents.weights, training.masters)
        run = reader(_run_table(location, contents, first), training.unread, other_views)
        if SOURCE_KEY in training.wrapper:
            table = _run_table(location, contents, Precision(contents.weights.tensors, has_masters=False))
            as_written = reader(table, training.unread, tuple)
            run.main_view = with_source_view(run, training.wrapper[SOURCE_KEY], as_written)
        return run


def _faults_in_copies(tag: TagFiles, contents: Contents) -> Iterator[str]:
    """DeepSpeed itself needs the other ranks' model files, and a model in low precision its own copy of the weights."""
    for name in contents.other_files:
        try:
            tag.parse(name)
        except DamagedError as error:
            yield str(error)
    table = TileTable(tag.storage.location)
    for name in contents.training.masters:
        copy = contents.weights.tensors[name]
        if isinstance(copy.array, FileArray):
            copy.add_to(table, name)
    yield from TiledReader(table, format="deepspeed", optimizer_conventions=(), unchecked=None).find_damage()


def _run_table(location: str, contents: Contents, precision: Precision) -> TileTable:
    training = contents.training
    table = _weights_table(location, contents, precision, f"{MODEL}.")
    if not precision.has_masters:
        for name, master in training.masters.items():
            master.add_to(table, slot_name(MASTER_COPY, unwrapped(name)))
        table.make_optional(f"{OPTIMIZER}.{MASTER_COPY}")

    for key, tree in _trees(contents).items():
        add_subtree(table, key, tree, contents.file)
    _add_optimizer(table, training, precision.slot_dtype)
    for key in (SCHEDULER, f"{SCHEDULER}s", TRAINER):
        table.make_optional(key)
    counters = {STEP: contents.state.get("global_steps"), SAMPLES: contents.state.get("global_samples")}
    table.add_optional_values({name: count for name, count in counters.items() if type(count) is int})
    if VERSION in contents.state:
        table.add_optional_values(position(table.values, f"{TRAINER}."))
    table.add_optional_values(scaler_values(training.wrapper))
    table.notes += training.notes
    client_keys = contents.state.keys() - ENGINE_KEYS - _BOOKKEEPING
    if contents.other_files and (client_keys or contents.weights.buffers):
        table.notes.append("each rank saved its own buffers and client_state, and those of rank 0 are shown")
    return table


def _weights_table(location: str, contents: Contents, precision: Precision, prefix: str) -> TileTable:
    weights = contents.weights
    table = TileTable(location)
    table.notes += precision.notes
    for name, tensor in precision.tensors.items():
        tensor.add_to(table, prefix + unwrapped(name))
    for alias, name in weights.ties.items():
        table.add_tie(prefix + unwrapped(alias), prefix + unwrapped(name))
    for name, value in weights.extra_state.items():
        add_subtree(table, prefix + unwrapped(name), value, contents.file)
    return table


def _add_optimizer(table: TileTable, training: Training, slot_dtype: str | None) -> None:
    keys: dict[str, None] = {}
    for parameter, slots in training.slots.items():
        keys |= dict.fromkeys(slots)
        for key, value in slots.items():
            name = slot_name(key, unwrapped(parameter))
            if not isinstance(value, Tensor):
                table.values[name] = value
            elif slot_dtype is not None and key in _SHAPED_LIKE_PARAMETER:
                value.as_dtype(slot_dtype).add_to(table, name)
            else:
                value.add_to(table, name)
    groups = [named_group(group, map(unwrapped, group["params"])) for group in training.groups]
    add_records(table, groups, keys, is_guess=training.is_guess)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _trees(contents: Contents) -> Mapping[str, Any]:
    """What is shown with the structure that it was saved in."""
    state = contents.state
    hidden = _SHOWN_ELSEWHERE | _LAYOUT | {key for key in _UNLESS_NONE if state.get(key) is None}
    if contents.training.is_in_model_file:
        hidden.add("optimizer")
    schedulers = {SCHEDULER: state.get("lr_scheduler")}
    if VERSION in state and state.get(SCHEDULERS):  # Lightning steps them itself
        hidden.add(SCHEDULERS)
        schedulers = one_or_several(SCHEDULER, state[SCHEDULERS])
    trees = {
        OPTIMIZER: contents.training.by_position,
        **schedulers,
        TRAINER: {key: value for key, value in state.items() if key not in hidden},
    }
    return {key: tree for key, tree in trees.items() if tree}
