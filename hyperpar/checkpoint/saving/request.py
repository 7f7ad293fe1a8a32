"""What one rank asks a save to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hyperpar.formats.writer import Writer
from hyperpar.rules import Rules
from hyperpar.state.capture import Captured, saved_leaves
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NO_NAMES, NameFilter


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = False
    first_replica: NameFilter = NO_NAMES
    rules: Rules = ()
    step: int | None = None
    after_commit: Callable[[], object] = lambda: None
    """Runs on rank 0, perhaps in the background. The save has not ended until it has."""


@dataclass(frozen=True)
class SaveRequest:
    leaves: Leaves
    writer: Writer
    options: SaveOptions
    platform_name: str | None = None
    """The platforms that own the tensors, if there are any."""
    record_lengths: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """In a checkpoint that is being converted, the tensors that already hold a record for each rank."""
    optimizer_conventions: Sequence[str] | None = None
    """Those of a checkpoint that is being converted."""


def request_save(state: Captured, writer: Writer, options: SaveOptions) -> SaveRequest:
    leaves = saved_leaves(state)
    return SaveRequest(leaves, writer, options, state.platform_name())
