"""Writes a native checkpoint: a data file from each rank, and then the manifest."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec

from hyperpar.errors import AlreadyExistsError, HyperparError, StorageError, name_ranks
from hyperpar.formats import hashing
from hyperpar.formats.native import directory
from hyperpar.formats.native.file_layout import FileLayout, lay_out
from hyperpar.formats.native.manifest import MANIFEST_NAME, encode_manifest, read_manifest
from hyperpar.formats.native.schema import FileEntry, Manifest, TensorEntry
from hyperpar.formats.step_names import LATEST_POINTER
from hyperpar.formats.writer import Save, Writer, Written
from hyperpar.platform.dispatch import main_platform_name
from hyperpar.reshard.write_plan import WritePlan
from hyperpar.storage import Storage

_CACHED_LAYOUTS = 4
_log = logging.getLogger("hyperpar")
_decode_report = msgspec.msgpack.Decoder(FileEntry | None).decode


class NativeWriter(Writer):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.location = storage.location

    def prepare(self, save: Save) -> None:
        if not save.overwrite and directory.is_committed(self.storage):
            raise AlreadyExistsError(
                f"there is already a checkpoint at {self.location}; pass overwrite=True to replace it"
            )
        if self.storage.size(LATEST_POINTER) is not None:
            raise AlreadyExistsError(
                f"{self.location} is a run's directory, whose steps this would hide; save into a folder within it"
            )
        self.storage.make()

    def write(self, save: Save, chunks: hashing.Chunks) -> Written:
        if not save.plan.written:  # a rank with nothing to write has no file
            return Written(msgspec.msgpack.encode(None), {})
        name = directory.data_file_name(save.save_id, save.rank)
        layout = _layout(save.plan, hashing.BLOCK_BYTES)
        with self.storage.create(name, layout.size) as write:
            write(layout.header)
            checksums = hashing.hash_tiles(save.plan.written, chunks, write)
            index = layout.index_rows + b"".join(checksums.values())
            write(index)
        return Written(msgspec.msgpack.encode(layout.entry(name, save.rank, index)), checksums)

    def commit(self, save: Save, reports: Sequence[bytes]) -> None:
        files: list[FileEntry | None] = [_decode_report(report) for report in reports]
        manifest = encode_manifest(_manifest(save, files))
        listed = set(self.storage.names())
        self._check_visible(files, listed)
        self.storage.publish(MANIFEST_NAME, manifest, replace=save.overwrite)

        kept = {file.name for file in files if file is not None}
        try:
            self.storage.delete([name for name in listed - kept if directory.is_own_file(name)])
        except HyperparError as error:
            _log.warning("the checkpoint is saved, but older files remain: %s", error)

    def abort(self, save: Save) -> None:
        with suppress(HyperparError):
            names = self.storage.names()
            self.storage.delete([name for name in names if save.save_id in name and directory.is_own_file(name)])
            self.storage.remove_if_empty()

    def post_receipt(self, save: Save, receipt: bytes) -> None:
        self.storage.publish(directory.receipt_name(save.save_id, save.rank), receipt)

    def read_receipts(self, save: Save, ranks: Collection[int]) -> dict[int, bytes]:
        listed = set(self.storage.names())
        receipts = {}
        for rank in ranks:
            name = directory.receipt_name(save.save_id, rank)
            if name in listed:
                file = self.storage.open(name)
                receipts[rank] = bytes(file.read(0, file.size))
        return receipts

    def has_receipt(self, save: Save) -> bool:
        return self.storage.size(directory.receipt_name(save.save_id, save.rank)) is not None

    def has_committed(self, save: Save) -> bool:
        return directory.is_committed(self.storage) and read_manifest(self.storage).body.save_id == save.save_id

    def _check_visible(self, files: Sequence[FileEntry | None], listed: Collection[str]) -> None:
        # A network file system's listing can lag behind, so a file that it lacks is asked for by name.
        unseen = [
            rank
            for rank, file in enumerate(files)
            if file is not None and file.name not in listed and self.storage.size(file.name) is None
        ]
        if unseen:
            raise StorageError(
                f"rank 0 cannot see the data of {name_ranks(unseen)} in {self.location}; "
                "every rank must save to the same directory, on storage that they share"
            )


@lru_cache(_CACHED_LAYOUTS)
def _layout(plan: WritePlan, block_bytes: int) -> FileLayout:
    return lay_out(plan.written, block_bytes)


def _manifest(save: Save, files: list[FileEntry | None]) -> Manifest:
    """The file table is in rank order, so that the plan's tilings, which name ranks, can be stored as they are."""
    conventions = save.optimizer_conventions
    platforms = save.platform_name.split("+")
    return Manifest(
        platform=save.platform_name,
        world_size=save.world_size,
        block_bytes=hashing.BLOCK_BYTES,
        files=files,
        tilings=list(save.plan.tilings),
        tensors={name: TensorEntry(*tensor) for name, tensor in save.plan.tensors.items()},
        ties=dict(save.plan.ties),
        values=save.plain_state.values,
        origins=save.plain_state.origins,
        containers=save.plain_state.containers,
        native_names=save.plain_state.native_names,
        native_optimizers=save.plain_state.native_optimizers,
        configs=save.plain_state.configs,
        outlines=save.plain_state.outlines,
        per_rank={name: list(lengths) for name, lengths in save.record_lengths.items()},
        optimizer_conventions=None if conventions is None else list(conventions),
        optional=sorted(save.optional),
        guessed_ties=sorted(save.guessed_ties),
        save_id=save.save_id,
        step=save.step,
        facts=save.facts,
        requires=sorted(save.record_features),
        main_platform=main_platform_name(platforms) if len(platforms) > 1 else None,
    )
