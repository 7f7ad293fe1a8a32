"""Opens Lightning's checkpoints: one file, or the directory that a sharded strategy writes."""

from collections.abc import Callable, Sequence

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.lightning.contents import WEIGHTS, has_optimizer, run_table
from hyperpar.formats.lightning_state import GLOBAL_STEP, VERSION
from hyperpar.formats.moving import add_moved
from hyperpar.formats.optimizers import ALL_CONVENTIONS, TORCH
from hyperpar.formats.pytorch.dcp_reading import open_dcp
from hyperpar.formats.pytorch.names import DCP_METADATA_FILE
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_names import MODEL
from hyperpar.formats.tiles import TiledReader, TileTable, first_unchecked
from hyperpar.formats.unread import unread_entries
from hyperpar.metadata import is_under
from hyperpar.storage import Storage

SHARDED_MARKER = "meta.pt"
"""A sharded strategy writes this last, beside DCP's files."""
_FORMAT = "lightning"


def open_torch_or_lightning(storage: Storage, file: str | None) -> Reader | None:
    """Any `torch.save` file. Only its contents tell Lightning's from another, so one format opens both."""
    stored = None if file is None else open_torch_file(Files(storage), file)
    return None if stored is None else as_lightning(stored) or stored


def open_sharded(storage: Storage, file: str | None) -> Reader | None:
    if file is not None or storage.size(SHARDED_MARKER) is None or storage.size(DCP_METADATA_FILE) is None:
        return None
    try:
        rest = open_torch_file(Files(storage), SHARDED_MARKER)
    except DamagedError:
        if storage.location.endswith(".ckpt"):
            raise
        return None  # it may be anyone's, and DCP's own files may be whole
    shards = None if rest is None or VERSION not in rest.metadata else open_dcp(storage, None)
    if rest is None or not isinstance(shards, TiledReader):
        return None

    table = TileTable(storage.location)
    for reader in (shards, rest):
        add_moved(table, reader, "", "")
        table.unread += reader.metadata.unread
    others = [name for name in storage.names() if not name.endswith(".distcp")]
    table.unread += unread_entries(others, [SHARDED_MARKER])
    # DCP's part is shown with all the rest optional, as it is when DCP's format opens the directory.
    table.optional.update(rest.metadata.names)
    unchecked = first_unchecked([shards, rest])
    return as_lightning(TiledReader(table, format=_FORMAT, optimizer_conventions=ALL_CONVENTIONS, unchecked=unchecked))


def as_lightning(stored: TiledReader) -> Reader | None:
    """The run under hyperpar's names, with Lightning's as another view; None if Lightning did not write it.

    A file without an optimizer is a model rather than a run, so it keeps Lightning's names as its first view.
    """
    metadata = stored.metadata
    weights_key = next((key for key in (WEIGHTS, MODEL) if any(is_under(name, key) for name in metadata.tensors)), None)
    step = metadata.values.get(GLOBAL_STEP)
    if VERSION not in metadata or weights_key is None or type(step) is not int:
        return None

    def view(table: TileTable, conventions: Sequence[str], other_views: Callable[[], Sequence[Reader]]) -> Reader:
        return TiledReader(
            table,
            format=_FORMAT,
            optimizer_conventions=conventions,
            unchecked=metadata.unchecked,
            step=step,
            unread=metadata.unread,
            notes=metadata.notes,
            other_views=other_views,
        )

    def as_run(other_views: Callable[[], Sequence[Reader]] = tuple) -> Reader:
        return view(run_table(stored, weights_key), [TORCH], other_views)

    def as_stored(other_views: Callable[[], Sequence[Reader]] = tuple) -> Reader:
        table = TileTable(metadata.location)
        add_moved(table, stored, "", "")
        table.containers = {name: list(containers) for name, containers in metadata.containers.items()}
        return view(table, metadata.optimizer_conventions, other_views)

    if has_optimizer(metadata):
        return as_run(lambda: [as_stored()])
    return as_stored(lambda: [as_run()])
