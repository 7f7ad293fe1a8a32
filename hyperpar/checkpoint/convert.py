"""Streams a checkpoint from one format into another."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hyperpar.checkpoint.converted import ConvertedReader, as_leaves, selected, view_to_convert, without
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.saving.committing import write_and_commit
from hyperpar.checkpoint.saving.preparing import prepare_save
from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest
from hyperpar.errors import AlreadyExistsError, InvalidValueError, NotFoundError
from hyperpar.files import sync_directory
from hyperpar.formats.hashing import Chunks
from hyperpar.formats.huggingface.assets import read_assets
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import NATIVE_NAME, Export, Format, format_named
from hyperpar.formats.renaming import without_guessed_ties
from hyperpar.formats.single_pass import in_single_pass, settle
from hyperpar.formats.source import as_source
from hyperpar.formats.writer import Save, Written
from hyperpar.platform.registry import lone_process
from hyperpar.rules import Rules, RulesLike, as_rules
from hyperpar.state.names import NameFilter
from hyperpar.storage import Storage, open_storage
from hyperpar.storage.base import storage_errors

_KEEP_GUESSED_TIES = (NATIVE_NAME, "hf")


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or would write.

    Args:
        source_format: The name of the format that was read.
        tensors: The shape and dtype of each tensor, by the name that it is written under.
        nbytes: Their size, with tied tensors counted once.
        left_out: The plain values and per-rank state for which the new format has no place.
        assets: The config and tokenizer files that were carried along.
        notes: Anything else that the user should know.
    """

    source_format: str
    tensors: dict[str, tuple[tuple[int, ...], str]]
    nbytes: int
    left_out: list[str]
    assets: list[str]
    notes: list[str]


@in_single_pass()
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = NATIVE_NAME,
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
        to: The format to write: `hyperpar`, `hf`, `dcp`, `orbax`, `mindspore`, or one that a plugin adds.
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
    new_format = _writable_format(to)
    target = open_storage(destination)
    _check_destination(target, new_format)
    checked_rules = as_rules(rules)
    ignored = NameFilter(ignore)
    progress = _Progress(on_progress)

    def is_unwanted(name: str) -> bool:
        return ignored(name) or (select is not None and not name.startswith(f"{select}."))

    opened = view_to_convert(open_checkpoint(source), select, ignored, checked_rules, to)
    opened.check_files()
    joined = opened.joined(checked_rules, is_unwanted)
    chosen = selected(joined, select, ignored)
    lost_ties = _guessed_ties_to_drop(chosen, checked_rules, new_format)
    chosen = without(chosen, set(lost_ties))
    converted = ConvertedReader(chosen, checked_rules, progress.advance)
    left_out = _left_out(converted, new_format)
    kept = without(converted, set(left_out))
    tensors = without_guessed_ties(kept).metadata.tensors
    progress.total_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if name not in kept.metadata.ties)

    carried = {} if new_format.is_one_file else _assets(source, opened.metadata.location, assets)
    if not dry_run:
        _write(kept, target, new_format, carried, shard_bytes)
    unread = [f"{part} is not read, and so is left out" for part in joined.metadata.unread]
    unread += [f"{name} is left out, since its shape is not known" for name in lost_ties]
    return Conversion(
        source_format=opened.metadata.format,
        tensors={name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()},
        nbytes=progress.total_bytes,
        left_out=left_out,
        assets=list(carried),
        notes=[*converted.notes, *unread, *joined.metadata.notes, *new_format.export_notes(kept.metadata)],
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


def _writable_format(name: str) -> Format:
    found = format_named(name)
    if name != NATIVE_NAME and found.write is None:
        raise InvalidValueError(f"hyperpar reads {name} but does not convert to it; try hyperpar, hf, dcp or orbax")
    return found


def _check_destination(target: Storage, new_format: Format) -> None:
    kind = target.kind()
    is_empty_directory = kind == "directory" and not target.names()
    if kind is not None and (new_format.is_one_file or not is_empty_directory):
        raise AlreadyExistsError(f"{target.location} already exists; remove it, or choose another destination")
    if new_format.name != NATIVE_NAME and target.remote:
        raise InvalidValueError(
            f"{new_format.name} is written only to a local path, found {target.location}; copy it after"
        )


def _left_out(reader: Reader, new_format: Format) -> list[str]:
    if new_format.name == NATIVE_NAME:
        return []
    return [*reader.metadata.per_rank, *new_format.cannot_store(as_source(reader))]


def _guessed_ties_to_drop(reader: Reader, rules: Rules, new_format: Format) -> list[str]:
    """A guess is passed on as a guess, where the format can say so. Rules would need the tensor's true shape."""
    can_pass_on = new_format.name in _KEEP_GUESSED_TIES and not rules
    return [] if can_pass_on else sorted(reader.metadata.guessed_ties)


def _assets(source: str | os.PathLike[str], opened_at: str, given: str | os.PathLike[str] | None) -> dict[str, bytes]:
    """If the source is a run, `opened_at` is its step, whose own files win."""
    storage = open_storage(source if given is None else given)
    assets = read_assets(storage)
    if given is not None and not assets:
        raise NotFoundError(f"there are no config or tokenizer files in {storage.location}")
    if given is None and opened_at.startswith(f"{storage.location}/"):
        step = opened_at.removeprefix(f"{storage.location}/")
        if storage.child(step).kind() == "file":  # the step's one file of weights
            step = step.rpartition("/")[0]
        assets |= read_assets(storage.child(step)) if step else {}
    return assets


def _write(reader: Reader, target: Storage, new_format: Format, assets: Mapping[str, bytes], shard_bytes: int) -> None:
    if target.remote:  # nothing can be renamed there, but it is no checkpoint until the manifest arrives
        _save(reader, target)
        for name, data in assets.items():
            target.publish(name, data)
        return
    with storage_errors("write", target.location), _moved_into_place(Path(target.location)) as path:
        if not new_format.is_one_file:
            path.mkdir()
        for name, data in assets.items():
            (path / name).write_bytes(data)
        if new_format.write is None:
            _save(reader, open_storage(path))
        else:
            new_format.write(Export(as_source(reader), path, shard_bytes))
        settle()


class _SettlingWriter(NativeWriter):
    """Nothing is committed until the source's CRCs have passed."""

    def write(self, save: Save, chunks: Chunks) -> Written:
        written = super().write(save, chunks)
        settle()
        return written


def _save(reader: Reader, storage: Storage) -> None:
    request = SaveRequest(
        leaves=as_leaves(reader),
        writer=_SettlingWriter(storage),
        options=SaveOptions(step=reader.metadata.step),
        record_lengths=reader.metadata.per_rank,
        optimizer_conventions=reader.metadata.optimizer_conventions,
        optional=reader.metadata.optional,
        guessed_ties=reader.metadata.guessed_ties,
        record_features=reader.metadata.requires if reader.metadata.per_rank else (),
    )
    write_and_commit(prepare_save(lone_process(), lambda: request))


@contextmanager
def _moved_into_place(destination: Path) -> Iterator[Path]:
    """Gives a path in a hidden directory. What is written there is synced, and then renamed to the destination."""
    open_storage(destination.parent).make()
    hidden = destination.parent / f".{destination.name[:100]}.{os.urandom(4).hex()}.converting"
    hidden.mkdir()
    try:
        yield hidden / destination.name
        for path in hidden.rglob("*"):
            if path.is_dir():
                sync_directory(path)
            else:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        os.rename(hidden / destination.name, destination)
        sync_directory(destination.parent)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
