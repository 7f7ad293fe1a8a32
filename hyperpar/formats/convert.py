"""Streams a checkpoint from one format into another."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hyperpar.checkpoint.aliasing import Aliased, names_of
from hyperpar.checkpoint.foreign import Export, Format, format_named
from hyperpar.checkpoint.locate import open_source
from hyperpar.checkpoint.names import NameFilter, wrapper_in
from hyperpar.checkpoint.saving.save import Save, SaveOptions
from hyperpar.checkpoint.source import Source
from hyperpar.errors import AlreadyExistsError, InvalidValueError, NotFoundError
from hyperpar.files import sync_directory
from hyperpar.formats.files import Files
from hyperpar.formats.stream import Converted, as_state, selected
from hyperpar.platform.registry import lone_process
from hyperpar.rules import RulesLike, as_rules
from hyperpar.storage import Storage, open_storage
from hyperpar.storage.base import storage_errors

NATIVE = "hyperpar"
_ASSET = re.compile(
    r"(\w+_)?config\.json|(\w+_)?tokenizer[\w.]*|(special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|(modeling|configuration|tokenization|(\w+_)?processing)_\w+\.py|bpe\.codes"
    r"|vocab[\w-]*\.\w+|merges\.txt|chat_template\.\w+|[\w.]+\.(model|tiktoken|spm)"
)


@dataclass(frozen=True)
class Conversion:
    source_format: str
    tensors: dict[str, tuple[tuple[int, ...], str]]
    """Each written name's shape and dtype."""
    nbytes: int
    left_out: list[str]
    """Plain values and per-rank state for which the format has no place."""
    assets: list[str]
    notes: list[str]


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = NATIVE,
    select: str | None = None,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    shard_bytes: int = 5 * 10**9,
    assets: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Writes a new checkpoint, whole or not at all, in one process and bounded memory.

    Args:
        select: Take only what is under this key, without the key.
        rules: As for `save`, with `source` as the program.
        shard_bytes: The largest file of a Hugging Face export, unless one tensor is larger.
        assets: The directory whose config and tokenizer files are carried along; by default, `source`.
        on_progress: Called with the bytes done and their total.
    """
    form, target = _writable(to), open_storage(destination)
    _check_destination(target, form)
    checked_rules, ignored, done = as_rules(rules), NameFilter(ignore), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if on_progress is not None:
            on_progress(min(done, total), total)  # some formats write a tied tensor twice

    def is_unwanted(name: str) -> bool:
        return ignored(name) or (select is not None and not name.startswith(f"{select}."))

    opened = open_source(source)
    opened.check_files()
    chosen = selected(opened.merged(checked_rules, is_unwanted), select, ignored)
    converted = Converted(chosen, checked_rules, advance)
    left_out = [*converted.per_rank, *form.cannot_store(converted)] if form else []
    omitted = set(left_out)
    kept = Aliased(converted, {name: name for name in names_of(converted) if name not in omitted})
    total = sum(tensor.nbytes for name, tensor in kept.tensors.items() if name not in kept.ties)
    carried = {} if form and form.is_one_file else _assets(source if assets is None else assets, assets is not None)
    if not dry_run:
        _write(kept, target, form, carried, shard_bytes)
    tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in kept.tensors.items()}
    notes = [*converted.notes, *(f"{part} cannot be read, and is left out" for part in opened.unread)]
    if to == "hf" and (wrapper := next(filter(None, map(wrapper_in, tensors)), None)):
        notes.append(f"transformers will not know names with the wrapper's {wrapper!r}; use --select, or a rename rule")
    return Conversion(opened.format, tensors, total, left_out, list(carried), notes)


def _writable(name: str) -> Format | None:
    form = None if name == NATIVE else format_named(name)
    if form is not None and form.write is None:
        raise InvalidValueError(f"hyperpar reads {name} but does not convert to it; try hyperpar, hf, dcp or orbax")
    return form


def _check_destination(target: Storage, form: Format | None) -> None:
    if target.kind() == "file" or target.names() or (form and form.is_one_file and target.kind()):
        raise AlreadyExistsError(f"{target.location} already exists; remove it, or choose another destination")
    if form is not None and target.remote:
        raise InvalidValueError(f"{form.name} is written only to a local path, found {target.location}; copy it after")


def _assets(location: str | os.PathLike[str], required: bool) -> dict[str, bytes]:
    storage = open_storage(location)
    names = [name for name in storage.names() if _ASSET.fullmatch(name)] if storage.kind() == "directory" else []
    found = {name: Files(storage).whole(name) for name in names if storage.child(name).kind() == "file"}
    if required and not found:
        raise NotFoundError(f"there are no config or tokenizer files in {storage.location}")
    return found


def _write(source: Source, target: Storage, form: Format | None, assets: dict[str, bytes], shard_bytes: int) -> None:
    if target.remote:  # the manifest, written last, is what makes it a checkpoint
        _save(source, target)
        for name, data in assets.items():
            target.publish(name, data)
        return
    with storage_errors("write", target.location), _staged(Path(target.location)) as path:
        if form is None or not form.is_one_file:
            path.mkdir()
        for name, data in assets.items():
            (path / name).write_bytes(data)
        if form is None or form.write is None:
            _save(source, open_storage(path))
        else:
            form.write(Export(source, path, shard_bytes))


def _save(source: Source, storage: Storage) -> None:
    Save(lone_process(), storage, as_state(source), SaveOptions(step=source.step, records=source.per_rank)).run()


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    open_storage(destination.parent).make()
    staging = destination.parent / f".{destination.name[:100]}.{os.urandom(4).hex()}.converting"
    staging.mkdir()
    try:
        yield staging / destination.name
        for path in staging.rglob("*"):
            if path.is_dir():
                sync_directory(path)
            else:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        os.rename(staging / destination.name, destination)
        sync_directory(destination.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
