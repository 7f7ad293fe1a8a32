"""The body of a manifest, as version 2 has it. A manifest of version 1 is migrated to this as it is read."""

from typing import Annotated, Any

import msgspec

from hyperpar.formats.run_record import StepFacts
from hyperpar.metadata import Container, NativeOptimizer, Origin
from hyperpar.reshard.tiling import Count, Positive, Tiling

BlockBytes = Annotated[int, msgspec.Meta(ge=16, le=64 << 20, multiple_of=16)]


class TensorEntry(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    dtype: str
    tiling: Count


class FileEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    size: Count
    header_bytes: Count
    header_checksum: str
    index_offset: Count
    index_checksum: str
    tiles: Count
    rank: Count | None = None
    """The rank that wrote it. Nothing but `inspect` depends on this."""
    unused_bytes: Count = 0
    """The size of the tiles in it that no tiling refers to, as in a file that is shared with an earlier step."""

    @property
    def data_bytes(self) -> int:
        """The size of the tiles that the checkpoint takes from this file."""
        return self.index_offset - self.header_bytes - self.unused_bytes


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A field that is not listed here is ignored, unless `requires` names a feature that goes with it."""

    platform: str
    world_size: Positive
    block_bytes: BlockBytes
    files: list[FileEntry | None]
    """Tilings refer to files by their position here."""
    tilings: list[Tiling]
    tensors: dict[str, TensorEntry]
    ties: dict[str, str] = {}
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    containers: dict[str, list[Container]] = {}
    native_names: dict[str, str] = {}
    native_optimizers: dict[str, NativeOptimizer] = {}
    configs: dict[str, dict[str, str]] = {}
    outlines: dict[str, str] = {}
    per_rank: dict[str, list[Count]] = {}
    optimizer_conventions: list[str] | None = None
    optional: list[str] = []
    guessed_ties: list[str] = []
    save_id: str = ""
    step: Count | None = None
    facts: StepFacts | None = None
    requires: list[str] = []
    main_platform: str | None = None
    """If there are several platforms, the one that owned every tensor which has no origin."""
