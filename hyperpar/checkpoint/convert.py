"""Streams a checkpoint from one format into another."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hyperpar.checkpoint.converting.assets import Like, find_assets, left_behind, with_agreeing_dtype
from hyperpar.checkpoint.converting.converted import ConvertedReader, as_leaves
from hyperpar.checkpoint.converting.destination import check_is_free, leftovers, moved_into_place
from hyperpar.checkpoint.converting.native import native_contents, plan_native, save_native
from hyperpar.checkpoint.converting.optimizers import prepare_optimizers
from hyperpar.checkpoint.converting.signals import fatal_signals_as_exit
from hyperpar.checkpoint.converting.source import selected, view_to_convert, without
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.saving.aliases import needless_aliases
from hyperpar.errors import InvalidValueError
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import NATIVE_NAME, Format, format_named, installed_formats, plan_export
from hyperpar.formats.saved_optimizers import parameter_links
from hyperpar.formats.single_pass import in_single_pass, settle
from hyperpar.rules import Rules, RulesLike, as_rules
from hyperpar.rules.choosing import Situation, choose_rules
from hyperpar.state.names import NameFilter
from hyperpar.storage import Storage, open_storage
from hyperpar.storage.base import storage_errors

_KEEP_GUESSED_TIES = (NATIVE_NAME, "hf")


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
        rules: As for `save`. They apply to the source as they would to a state.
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
    is_native = new_format.name == NATIVE_NAME
    target = open_storage(destination)
    _check_destination(target, new_format)
    given_rules = as_rules(rules)
    ignored = NameFilter(ignore)
    progress = _Progress(on_progress)

    def is_unwanted(name: str) -> bool:
        return ignored(name) or (select is not None and not name.startswith(f"{select}."))

    opened = view_to_convert(open_checkpoint(source), select, ignored, given_rules, new_format.name)
    opened.check_files()
    like_model = None if like is None or template is None else Like(like, template.metadata)
    found_assets = find_assets(source, opened.metadata, assets, like_model, new_format.name)
    joined = opened.joined(given_rules, is_unwanted)
    chosen, on_optimizers = prepare_optimizers(selected(joined, select, ignored), new_format.name, like is not None)
    stored = None if template is None else template.metadata
    read_file = partial(found_assets.read, chosen.metadata)
    situation = Situation(lambda: as_leaves(chosen, parameter_links(chosen.metadata)), stored, read_file)
    choice = choose_rules(given_rules, situation._replace(source=chosen.metadata))
    lost_ties = _guessed_ties_to_drop(chosen, choice.rules, new_format)
    aliases = _aliases_to_drop(chosen, choice.aliases, new_format)
    converted = ConvertedReader(without(chosen, {*lost_ties, *aliases}), choice.rules, progress.advance)

    offered = converted if is_native else without(converted, converted.metadata.per_rank)
    found_assets = with_agreeing_dtype(found_assets, chosen.metadata, converted.metadata)
    request = ExportRequest(
        reader=offered,
        like=template,
        assets=found_assets.files,
        shard_bytes=shard_bytes,
        base=found_assets.base,
        destination_name=Path(target.location).name,
    )
    plan = plan_native(request) if is_native else plan_export(new_format, request)
    stored_once = (name for name in offered.metadata.tensors if name not in offered.metadata.ties)
    progress.total_bytes = sum(offered.metadata.tensors[name].nbytes for name in stored_once if name in plan.carried)
    with fatal_signals_as_exit():
        if not dry_run and target.remote:
            _upload(native_contents(request)[0], plan.assets, target)
        elif not dry_run:
            _write(plan, target, new_format.is_one_file)
    on_leftovers = [f"{path} is from another conversion; remove it if none is running" for path in leftovers(target)]

    unread = left_behind(found_assets, joined.metadata, plan.assets, new_format.name)
    unread += [f"{name} is left out, since its shape is not known" for name in lost_ties]
    unread += [f"{name} is left out, as in the model's own files, since it is tied to another" for name in aliases]
    return Conversion(
        source_format=opened.metadata.format,
        tensors={name: (tensor.shape, tensor.dtype) for name, tensor in plan.tensors.items()},
        nbytes=progress.total_bytes,
        left_out=[name for name in converted.metadata.names if name not in plan.carried],
        assets=list(plan.assets),
        notes=[
            *choice.notes,
            *converted.notes,
            *unread,
            *joined.metadata.notes,
            *on_optimizers,
            *plan.notes,
            *on_leftovers,
        ],
        format=new_format.name,
        renamed={name: new_name for name, new_name in plan.carried.items() if new_name != name},
        rules=[repr(rule) for rule in choice.chosen],
    )


class _Progress:
    def __init__(self, on_progress: Callable[[int, int], object] | None) -> None:
        self._on_progress = on_progress
        self._done_bytes = 0
        self.total_bytes = 0

    def advance(self, nbytes: int) -> None:
        self._done_bytes += nbytes
        if self._on_progress is not None:
            # Some formats write a tied tensor twice.
            self._on_progress(min(self._done_bytes, self.total_bytes), self.total_bytes)


def _writable_format(name: str, like: Reader | None) -> Format:
    if name is _UNSTATED:
        name = NATIVE_NAME if like is None else like.metadata.format
    found = format_named(name)
    if not _is_writable(found):
        writable = ", ".join(other.name for other in installed_formats().values() if _is_writable(other))
        raise InvalidValueError(f"hyperpar reads {name} but does not convert to it; pass --to with one of: {writable}")
    return found


def _is_writable(candidate: Format) -> bool:
    return candidate.name == NATIVE_NAME or candidate.write is not None or candidate.plan_export is not None


def _check_destination(target: Storage, new_format: Format) -> None:
    check_is_free(target, new_format.is_one_file)
    if new_format.name != NATIVE_NAME and target.remote:
        raise InvalidValueError(
            f"{new_format.name} is written only to a local path, found {target.location}; copy it after"
        )


def _aliases_to_drop(reader: Reader, aliases: Sequence[str], new_format: Format) -> list[str]:
    """Only the model's own library ties them again as it loads."""
    sure_ties = {
        alias: name for alias, name in reader.metadata.ties.items() if alias not in reader.metadata.guessed_ties
    }
    return sorted(needless_aliases(sure_ties, aliases)) if new_format.name == "hf" else []


def _guessed_ties_to_drop(reader: Reader, rules: Rules, new_format: Format) -> list[str]:
    """A guess is passed on as a guess, where the format can say so. Rules would need the tensor's true shape."""
    can_pass_on = new_format.name in _KEEP_GUESSED_TIES and not rules
    return [] if can_pass_on else sorted(reader.metadata.guessed_ties)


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
