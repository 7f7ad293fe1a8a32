"""A conversion to hyperpar's own format, which is a save by one process."""

from hyperpar.checkpoint.converting.converted import as_leaves
from hyperpar.checkpoint.converting.native_like import made_like
from hyperpar.checkpoint.saving.committing import write_and_commit
from hyperpar.checkpoint.saving.preparing import prepare_save
from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.hashing import Chunks
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader, without_guessed_ties
from hyperpar.formats.single_pass import settle
from hyperpar.formats.writer import Save, Written
from hyperpar.platform.registry import lone_process
from hyperpar.storage import Storage, open_storage


def plan_native(request: ExportRequest) -> ExportPlan:
    reader, notes = native_contents(request)
    return ExportPlan(
        tensors=without_guessed_ties(reader).metadata.tensors,
        carried={stored: name for name, stored in reader.stored_names.items()},
        write=lambda path: save_native(reader, open_storage(path)),
        assets=request.assets,
        notes=notes,
    )


def native_contents(request: ExportRequest) -> tuple[RenamedReader, list[str]]:
    """What is to be saved, and notes on it."""
    reader = request.reader
    if request.like is not None:
        return made_like(reader, request.like.metadata)
    return RenamedReader(reader, {name: name for name in reader.metadata.names}, reader.metadata), []


class _SettlingWriter(NativeWriter):
    """Nothing is committed until the source's CRCs have passed."""

    def write(self, save: Save, chunks: Chunks) -> Written:
        written = super().write(save, chunks)
        settle()
        return written


def save_native(reader: Reader, storage: Storage) -> None:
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
