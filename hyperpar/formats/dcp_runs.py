"""Runs that keep one distributed checkpoint for each step, in folders such as torchtitan's `step-100`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from hyperpar.errors import DamagedError
from hyperpar.formats import torchtitan
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.hyper_parallel import metadata_files, open_hyper_parallel
from hyperpar.formats.megatron.reading import open_megatron
from hyperpar.formats.pytorch.dcp_reading import open_dcp
from hyperpar.formats.pytorch.exports.source_view import with_source_view
from hyperpar.formats.pytorch.names import DCP_METADATA_FILE
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.step_names import parse_step_name
from hyperpar.storage import Storage

_STEP_FOLDER = re.compile(r"(?:(?:global_)?step|checkpoint|ckpt|dcp)[-_=]?(\d{1,18})", re.ASCII)
_SEED_FOLDER = "step-0"  # torchtitan's initial weights, with no optimizer


def open_dcp_with_views(storage: Storage, file: str | None) -> Reader | None:
    dcp = open_dcp(storage, file)
    if dcp is None:
        return None
    reader = _WithRunView(dcp) if torchtitan.has_flat_optimizer(dcp) else dcp
    return reader if dcp.source is None else with_source_view(reader, dcp.source)


def find_dcp_steps(storage: Storage, names: Sequence[str]) -> Iterator[FoundStep]:
    for name in names:
        match = _STEP_FOLDER.fullmatch(name)
        if match is None or name == _SEED_FOLDER or parse_step_name(name) is not None:
            continue
        folder = storage.child(name)
        listing = folder.names() if folder.kind() == "directory" else []
        # The metadata is written last. Without collectives, each rank writes its own.
        if metadata_files(listing) or f"__0{DCP_METADATA_FILE}" in listing:
            yield FoundStep(int(match[1]), name, partial(_open_step, folder, int(match[1])))


def _open_step(folder: Storage, step: int) -> Reader:
    reader = open_megatron(folder, None) or open_hyper_parallel(folder, None) or open_dcp_with_views(folder, None)
    if reader is None:
        raise DamagedError(f"{folder.path(DCP_METADATA_FILE)} is missing; copy it again")
    reader.metadata = replace(reader.metadata, step=step)
    return reader


class _WithRunView(RenamedReader):
    """The names stay as they are stored, and hyperpar's own are offered as a view."""

    def __init__(self, dcp: Reader) -> None:
        step = torchtitan.recorded_step(dcp)
        super().__init__(dcp, {name: name for name in dcp.metadata.names}, replace(dcp.metadata, step=step))
        self._view = cache(lambda: torchtitan.run_view(dcp, self.metadata.step))

    def other_views(self) -> Sequence[Reader]:
        return [self._view()]
