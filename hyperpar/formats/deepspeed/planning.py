"""Plans an export as a universal checkpoint, which DeepSpeed loads at any ZeRO stage and on any number of ranks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats import run_names
from hyperpar.formats.deepspeed.contents import MODEL_FILE
from hyperpar.formats.deepspeed.export_groups import trained_parameters
from hyperpar.formats.deepspeed.views import ENGINE_KEYS, unwrapped
from hyperpar.formats.deepspeed.writing import Universal, write_universal
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.output_layers import add_tied_output_layer
from hyperpar.formats.pytorch.exports.completing import regroup_schedulers
from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Optimizer, Stored, name_of
from hyperpar.formats.pytorch.exports.like import made_like
from hyperpar.formats.pytorch.exports.reading import read_contents
from hyperpar.formats.pytorch.exports.source_view import describe_source
from hyperpar.formats.pytorch.exports.values import is_storable, numpy_notes, pickled_tree
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.formats.pytorch.optimizers import slot_name
from hyperpar.formats.reader import Reader
from hyperpar.metadata import is_under
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.record import MASTER_COPY

_CLIENT_PREFIX = f"{run_names.TRAINER}."
_OF_LAYOUT = ("dp_world_size", "mp_world_size")
_OF_ENGINE = ("skipped_steps", "ds_config", "ds_version")
_RESERVED_KEYS = {*ENGINE_KEYS, *_OF_LAYOUT, "num_experts"}


def plan_deepspeed(request: ExportRequest) -> ExportPlan:
    reader = request.reader
    check_dtypes(reader.metadata, lambda dtype: dtype in DTYPES.values(), "PyTorch has no")
    contents = _read(reader)
    add_tied_output_layer(contents, request.assets)
    keeps_source_names = request.like is None and not any(own.has_torch_names for own in contents.optimizers)
    if request.like is not None:
        contents = made_like(contents, _without_engine(_read(request.like)))
    regroup_schedulers(contents)
    universal = _arranged(contents, reader.metadata.values.get(run_names.SAMPLES))

    shown = _as_read(universal)
    stored_names = {entry.source: name for name, entry in shown.items() if entry.source and entry.tensor}
    values = [entry.source for entry in shown.values() if entry.source is not None and entry.tensor is None]
    absorbed = [*contents.absorbed, *(name for own in contents.optimizers for name in own.absorbed)]
    others = list(dict.fromkeys([*absorbed, *values]))
    source = describe_source(reader, stored_names, others, keeps_source_names)
    # DeepSpeed's own view shows a master copy as the weight itself.
    renamed = {name: own for name, own in stored_names.items() if f".{MASTER_COPY}." not in own}
    return ExportPlan(
        tensors={name: entry.tensor for name, entry in shown.items() if entry.tensor is not None},
        carried={name: name for name in (*others, *stored_names)} | ({} if keeps_source_names else renamed),
        write=partial(write_universal, universal, source),
        assets=request.assets,
        notes=list(dict.fromkeys([*contents.notes, *numpy_notes(shown.values())])),
    )


def _read(reader: Reader) -> Contents:
    """In a run of DeepSpeed's own, the client state goes back to the top level."""
    contents = read_contents(reader)
    if reader.metadata.format != "deepspeed" or f"{_CLIENT_PREFIX}dp_world_size" not in contents.entries:
        return contents
    for name in (run_names.STEP, run_names.SAMPLES, *(_CLIENT_PREFIX + key for key in _OF_LAYOUT)):
        if contents.entries.pop(name, None) is not None:
            contents.absorbed.append(name)
    for name in [name for name in contents.entries if name.startswith(_CLIENT_PREFIX)]:
        if name.removeprefix(_CLIENT_PREFIX) not in contents.entries:
            contents.entries[name.removeprefix(_CLIENT_PREFIX)] = contents.entries.pop(name).moved(_CLIENT_PREFIX, "")
    return contents


def _without_engine(like: Contents) -> Contents:
    """The engine's counters and its config are no part of the program's state."""
    keys = (*_OF_ENGINE, run_names.SCALER)
    entries = {name: entry for name, entry in like.entries.items() if not any(is_under(name, key) for key in keys)}
    return replace(like, entries=entries)


def _arranged(contents: Contents, samples: object) -> Universal:
    optimizer = _only_optimizer(contents)
    model_prefix = contents.model_prefixes[0] if optimizer is None else optimizer.model_prefix
    model_names = set(contents.model_names(model_prefix))
    # A scheduler means nothing without its optimizer's groups and rates, so it is then client state.
    schedulers = [] if optimizer is None else contents.scheduler_prefixes()
    module: dict[str, Entry] = {}
    scheduler: dict[str, Entry] = {}
    client: dict[str, Entry] = {}
    for name, entry in contents.entries.items():
        if not is_storable(entry) or not entry.path:
            continue
        if name in model_names:
            module[name.removeprefix(model_prefix)] = replace(entry, is_numpy=False)
        elif len(schedulers) == 1 and name.startswith(schedulers[0]):
            scheduler[name.removeprefix(schedulers[0])] = entry.moved(schedulers[0], "")
        elif entry.path[0][1] not in _RESERVED_KEYS:
            client[name] = replace(entry, path=(("dict", entry.path[0][1]), *entry.path[1:]))
    for tree in (scheduler, client):  # a dry run refuses what the real one would
        pickled_tree({name: Entry(entry.path, None) for name, entry in tree.items()})

    universal = Universal(
        step=contents.step or 0,
        samples=samples if type(samples) is int else None,
        module=module,
        scheduler=scheduler,
        client=client,
        optimizer=trained_parameters(contents, optimizer, module, has_scheduler=bool(scheduler)),
    )
    if optimizer is not None:
        contents.notes += contents.notes_on_model(optimizer)
    contents.notes += _notes(universal, model_prefix, schedulers, has_optimizer=optimizer is not None)
    return universal


def _only_optimizer(contents: Contents) -> Optimizer | None:
    if len(contents.optimizers) > 1:
        names = [optimizer.name for optimizer in contents.optimizers]
        raise UnsupportedFormatError(
            f"a DeepSpeed engine has one optimizer, and the checkpoint has {some_names(names)}; make an export for "
            "each, and leave the others out of it with --ignore"
        )
    return next(iter(contents.optimizers), None)


def _notes(universal: Universal, model_prefix: str, schedulers: list[str], has_optimizer: bool) -> list[str]:
    notes = []
    optimizer = universal.optimizer
    if not has_optimizer:
        model = f"{model_prefix}*" if model_prefix else "every tensor"
        notes.append(
            f"the checkpoint has no optimizer, so DeepSpeed's starts anew, and {model} is taken for the model; if that "
            "is under another key, pass it as --select"
        )
    if len(schedulers) > 1:
        notes.append(
            f"an engine has one scheduler, so {some_names([own.removesuffix('.') for own in schedulers])} are in the "
            "client state; leave all but the engine's out with --ignore, or pass load_lr_scheduler_states=False"
        )
    elif not universal.scheduler:
        notes.append(
            "the export has no scheduler for the engine. If that has one, pass load_lr_scheduler_states=False; it "
            "then starts from step 0, so advance it to the run's step, from the rates that it was made with"
        )
    if any(is_under(name, run_names.SCALER) for name in universal.client):
        notes.append(f"DeepSpeed's loss scale starts anew; {run_names.SCALER} is in the client state")

    updated = [name for name, slots in optimizer.slots.items() if any(entry.source for entry in slots.values())]
    identities = {universal.module[name].content.identity for name in updated}
    floats = {name: entry.content for name, entry in universal.module.items() if entry.is_float}
    untrained = [name for name, own in floats.items() if isinstance(own, Stored) and own.identity not in identities]
    if untrained:
        notes.append(
            f"load_universal restores buffers, but no frozen parameter. If any of {some_names(untrained)} is one, load "
            f"the model from the key 'module' of {universal.tag}/{MODEL_FILE} before deepspeed.initialize"
        )
    return notes


def _as_read(universal: Universal) -> Mapping[str, Entry]:
    """The entries, by the names under which hyperpar reads such a checkpoint."""
    optimizer = universal.optimizer
    shown = {f"{run_names.MODEL}.{unwrapped(name)}": entry for name, entry in universal.module.items()}
    if len(shown) < len(universal.module):
        raise UnsupportedFormatError("two of the model's names differ only by a wrapper's prefix; rename one")
    shown |= {f"{run_names.SCHEDULER}.{name_of(entry.path)}": entry for entry in universal.scheduler.values()}
    shown |= {_CLIENT_PREFIX + name_of(entry.path): entry for entry in universal.client.values()}
    for name, slots in optimizer.slots.items():
        shown |= {slot_name(key, unwrapped(name)): entry for key, entry in slots.items()}
    return shown | {slot_name(MASTER_COPY, unwrapped(name)): entry for name, entry in optimizer.masters.items()}
