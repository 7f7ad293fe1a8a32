"""Which boxes one rank reads, worked out before any data moves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hyperpar.layout import Box
from hyperpar.reshard.bindings import Binding
from hyperpar.reshard.matching import Match
from hyperpar.state.leaves import Leaves


@dataclass(frozen=True)
class ReadPlan:
    """The tensors that a rank fills, in order. It holds names and boxes, and none of the program's objects."""

    bindings: Mapping[str, Binding]
    shards: Mapping[str, tuple[Box, ...]]
    """The boxes that the rank holds of each of those tensors."""
    aliases: Mapping[str, str]
    """Tensors that are filled by loading another name."""

    def stored_boxes(self) -> Iterator[tuple[str, Box]]:
        """Each box of a stored tensor that the rank reads, in order."""
        for name, binding in self.bindings.items():
            for shard in self.shards[name]:
                if shard.volume:
                    yield from binding.stored_boxes(shard)


def plan_reads(leaves: Leaves, match: Match) -> ReadPlan:
    """The reads that fill the matched tensors. Most are in the state's order, which is usually the stored one."""
    bindings = match.bindings
    shards = {name: view.boxes for name, view in leaves.tensors.items() if name in bindings}
    if match.aliases:
        bindings = {name: binding for name, binding in bindings.items() if name not in match.aliases}
    return ReadPlan(bindings, shards, match.aliases)
