"""How a plugin declares a format, and which formats are installed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hyperpar.errors import InvalidValueError
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader, without_guessed_ties
from hyperpar.formats.source import Source, as_reader, as_source
from hyperpar.hooks.plugins import cache_until_reset, declared, declared_by_name
from hyperpar.metadata import Metadata
from hyperpar.storage import Storage

NATIVE_NAME = "hyperpar"


@dataclass(frozen=True)
class Export:
    """What a format is to write.

    Args:
        source: The checkpoint. `reader` gives the same in the newer interface.
        path: An empty local directory, or the path of a new file. It is moved into place, durably, once the format's
            `write` has returned.
        shard_bytes: The size of the largest file that the user wants, for formats that can split a checkpoint.
    """

    source: Source
    path: Path
    shard_bytes: int

    @property
    def reader(self) -> Reader:
        """The checkpoint to write."""
        return as_reader(self.source)


def _nothing(source: object) -> list[str]:
    """The default, which has nothing to report.

    Args:
        source: The checkpoint to be exported.

    Returns:
        An empty list.
    """
    return []


@dataclass(frozen=True)
class Format:
    """A way to lay a checkpoint out in files. A plugin declares it through the hook `hyperpar_formats`.

    Args:
        name: What users call it, as in `hyperpar convert --to NAME`.
        open: Takes a directory and, if the user's path was a file in it, that file's name. It returns a reader, or
            None for what is in another format.
        write: Writes an export under the checkpoint's own names. Without this or `plan_export`, the format can only
            be read.
        cannot_store: Takes the checkpoint to be exported, and returns the names of the plain values in its `values`
            for which the format has no place. They are left out, and the user is told.
        is_one_file: Whether an export is one file, rather than a directory.
        export_notes: Takes the metadata of an export, and returns any warnings for the user.
        plan_export: Plans an export that may have other names, or be like another checkpoint. It takes the place of
            `write`, `cannot_store` and `export_notes`.
    """

    name: str
    open: Callable[[Storage, str | None], Reader | Source | None]
    write: Callable[[Export], None] | None = None
    cannot_store: Callable[[Source], list[str]] = _nothing
    is_one_file: bool = False
    _keep_run: None = field(default=None, repr=False)  # has no effect, but is part of a released signature
    export_notes: Callable[[Metadata], list[str]] = field(default=_nothing, kw_only=True)
    plan_export: Callable[[ExportRequest], ExportPlan] | None = field(default=None, kw_only=True)


def plan_export(new_format: Format, request: ExportRequest) -> ExportPlan:
    """Asks a format what it will write, in whichever of the two ways it has declared that."""
    if new_format.plan_export is not None:
        return new_format.plan_export(request)
    write = new_format.write
    assert write is not None
    if request.like is not None:
        raise InvalidValueError(f"an export to {new_format.name} cannot be like another checkpoint; leave out --like")
    unstorable = set(new_format.cannot_store(as_source(request.reader)))
    carried = {name: name for name in request.reader.metadata.names if name not in unstorable}
    kept = RenamedReader(request.reader, carried)
    return ExportPlan(
        tensors=without_guessed_ties(kept).metadata.tensors,
        carried=carried,
        write=lambda path: write(Export(as_source(kept), path, request.shard_bytes)),
        assets={} if new_format.is_one_file else request.assets,
        notes=new_format.export_notes(kept.metadata),
    )


@cache_until_reset
def installed_formats() -> dict[str, Format]:
    """The formats by name, in the order in which to try them.

    The native format always comes first, and cannot be replaced. Its data files are safetensors, so another format
    could take one rank's file for a whole model.
    """
    formats = declared_by_name("hyperpar_formats", Format)
    native = [candidate for candidate in declared("hyperpar_formats", Format) if isinstance(candidate, NativeFormat)]
    others = {name: candidate for name, candidate in formats.items() if name != NATIVE_NAME}
    return {candidate.name: candidate for candidate in native} | others


class NativeFormat(Format):
    """hyperpar's own format, which is written by a save rather than by an export."""


def format_named(name: str) -> Format:
    formats = installed_formats()
    if name not in formats:
        raise InvalidValueError(f"there is no format {name!r}; the formats are: {', '.join(formats)}")
    return formats[name]
