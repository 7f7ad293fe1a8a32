"""Streams a checkpoint from one format into another."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hyperpar.checkpoint.converting.assets import Like, left_behind
from hyperpar.checkpoint.converting.converted import Progress
from hyperpar.checkpoint.converting.destination import check_is_free, leftovers, moved_into_place
from hyperpar.checkpoint.converting.native import native_contents, plan_native, save_native
from hyperpar.checkpoint.converting.preparing import Options, PreparedSource, prepare_source
from hyperpar.checkpoint.converting.signals import fatal_signals_as_exit
from hyperpar.checkpoint.converting.source import without
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.errors import InvalidValueError
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.peft.reading import shows_adapters
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import NATIVE_NAME, Format, format_named, installed_formats, plan_export
from hyperpar.formats.single_pass import in_single_pass, settle
from hyperpar.metadata import Metadata
from hyperpar.rules import RulesLike, as_rules
from hyperpar.state.names import NameFilter
from hyperpar.storage import Storage, open_storage
from hyperpar.storage.base import storage_errors


class _UnstatedFormat(str):
    """The default of `to`. It reads as `hyperpar`, but gives way to `like`, as that name passed on purpose does not."""


_UNSTATED = _UnstatedFormat(NATIVE_NAME)


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or would write.

    Args:
        source_format: The name of the format that was read.
        tensors: The shape and dtype of each tensor, by the name that it is written under.
        nbytes: Their size, with tied tensors counted once.
        left_out: The tensors, plain values and per-rank state for which the new format has no place.
        assets: The config and tokenizer files that were carried along.
        notes: Anything else that the user should know.
        format: The name of the format that was written.
        renamed: The new name of each tensor and value that the format's own tool calls otherwise.
        rules: The rules that `"auto"` stood for.
    """

    source_format: str
    tensors: dict[str, tuple[tuple[int, ...], str]]
    nbytes: int
    left_out: list[str]
    assets: list[str]
    notes: list[str]
    format: str = NATIVE_NAME
    renamed: dict[str, str] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)


@in_single_pass()
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = _UNSTATED,
    like: str | os.PathLike[str] | None = None,
    select: str | None = None,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    shard_bytes: int = 5 * 10**9,
    assets: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Writes a new checkpoint, whole or not at all, in one process and in bounded memory.

    Args:
        source: A checkpoint in any format, or a run's directory, which stands for its latest step.
        destination: Where to write. Nothing may be there yet, except an empty directory.
        to: The format to write: `hyperpar`, `hf`, `peft`, `dcp`, `deepspeed`, `orbax`, `mindspore`, or one that a
            plugin adds. By default it is that of `like`, or else `hyperpar`.
        like: A checkpoint of the program that will open the result. It supplies the structure and the names, where
            the source is from another framework. Its weights are not used.
        select: Take only what is under this key, and drop the key from the names.
        ignore: Patterns of names to leave out.
        rules: As for `save`, so `"auto"` too. They apply to the source as they would to a state.
        shard_bytes: The size of the largest file of a Hugging Face export, unless one tensor is larger.
        assets: The directory whose config and tokenizer files are carried along. By default, it is the source.
        dry_run: Whether to write nothing, and only say what would be written.
        on_progress: Is called with the bytes done so far, and their total.

    Returns:
        What was written, and what was left out.

    Raises:
        AlreadyExistsError: If something is at the destination.
        NotFoundError: If there is no checkpoint at the source.
        DamagedError: If the source is not whole.
        MismatchError: If the source does not fit `like`.
        UnsupportedFormatError: If the new format cannot hold one of the tensors.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> hp.save("checkpoint", {"model": {"bias": np.zeros(3, "float32")}, "epoch": 4})
        >>> hp.convert("checkpoint", "exported", to="hf", select="model").tensors
        {'bias': ((3,), 'float32')}
    """
    template = None if like is None else open_checkpoint(like)
    new_format = _writable_format(to, template)
    target = open_storage(destination)
    _check_destination(target, new_format)
    options = Options(
        to=new_format.name,
        like=None if like is None or template is None else Like(like, template),
        select=select,
        ignore=NameFilter(ignore),
        rules=as_rules(rules),
        assets=assets,
    )
    progress = Progress(on_progress)
    prepared = prepare_source(source, options, progress)

    is_native = new_format.name == NATIVE_NAME
    contents = prepared.reader.metadata
    request = ExportRequest(
        reader=prepared.reader if is_native else without(prepared.reader, contents.per_rank),
        like=template,
        assets=prepared.assets.files,
        shard_bytes=shard_bytes,
        base=prepared.assets.base,
        destination_name=Path(target.location).name,
    )
    plan = plan_native(request) if is_native else plan_export(new_format, request)
    progress.total_bytes = _carried_bytes(contents, plan)
    with fatal_signals_as_exit():
        if not dry_run and target.remote:
            _upload(native_contents(request)[0], plan.assets, target)
        elif not dry_run:
            _write(plan, target, new_format.is_one_file)
    return _account(prepared, plan, new_format.name, target)


def _carried_bytes(contents: Metadata, plan: ExportPlan) -> int:
    stored_once = contents.tensors.keys() - contents.ties.keys()
    return sum(contents.tensors[name].nbytes for name in stored_once if name in plan.carried)


def _account(prepared: PreparedSource, plan: ExportPlan, to: str, target: Storage) -> Conversion:
    contents = prepared.reader.metadata
    on_files = left_behind(prepared.assets, prepared.stored, plan.assets, to)
    on_leftovers = [f"{path} is from another conversion; remove it if none is running" for path in leftovers(target)]
    return Conversion(
        source_format=prepared.stored.format,
        tensors={name: (tensor.shape, tensor.dtype) for name, tensor in plan.tensors.items()},
        nbytes=_carried_bytes(contents, plan),
        left_out=[name for name in contents.names if name not in plan.carried],
        assets=list(plan.assets),
        notes=[*prepared.notes, *on_files, *plan.notes, *on_leftovers],
        format=to,
        renamed={name: new_name for name, new_name in plan.carried.items() if new_name != name},
        rules=[repr(rule) for rule in prepared.chosen_rules],
    )


def _writable_format(name: str, like: Reader | None) -> Format:
    if name is _UNSTATED:
        name = NATIVE_NAME if like is None else _format_of(like.metadata)
    found = format_named(name)
    if not _is_writable(found):
        writable = ", ".join(other.name for other in installed_formats().values() if _is_writable(other))
        raise InvalidValueError(f"hyperpar reads {name} but does not convert to it; pass --to with one of: {writable}")
    return found


def _format_of(like: Metadata) -> str:
    return "peft" if shows_adapters(like) else like.format


def _is_writable(candidate: Format) -> bool:
    return candidate.name == NATIVE_NAME or candidate.write is not None or candidate.plan_export is not None


def _check_destination(target: Storage, new_format: Format) -> None:
    check_is_free(target, new_format.is_one_file)
    if new_format.name != NATIVE_NAME and target.remote:
        raise InvalidValueError(
            f"{new_format.name} is written only to a local path, found {target.location}; copy it after"
        )


def _write(plan: ExportPlan, target: Storage, is_one_file: bool) -> None:
    with storage_errors("write", target.location), moved_into_place(Path(target.location), is_one_file) as path:
        for name, data in plan.assets.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
        plan.write(path)
        settle()


def _upload(reader: Reader, assets: Mapping[str, bytes], target: Storage) -> None:
    """Nothing can be renamed in an object store, but it holds no checkpoint until the manifest arrives."""
    save_native(reader, target)
    for name, data in assets.items():
        folder, _, file = name.rpartition("/")
        place = target.child(folder) if folder else target
        place.make()
        place.publish(file, data)
