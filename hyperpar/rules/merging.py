"""The rule for files that each hold one tensor-parallel rank's shard, and do not say along which dim."""

from collections.abc import Sequence

from hyperpar.rules.base import Rule, Text
from hyperpar.rules.patterns import compile_pattern
from hyperpar.rules.routes import MappedLeaf


class Merge(Rule, frozen=True):
    """The shards of a stored tensor lie side by side along `dim`, in rank order.

    This is for a checkpoint that has a file for each tensor-parallel rank, such as `iter_000000100_model_mp_0.pt` or
    Megatron's `mp_rank_00/`, and does not record how its tensors were cut. Other checkpoints need no such rule, and are
    not affected by one. In Megatron's, the rule for a parameter applies to its slots too.

    Args:
        pattern: Matches the names of the sharded tensors. Unlike any other rule's, it is matched against stored names.
        dim: The dim along which they were cut.

    Examples:
        Here the first projection was cut by rows, and the second by columns.

        >>> from hyperpar.checkpoint.rules import Merge
        >>> [Merge("up.weight", dim=0), Merge("down.weight", dim=1)]
        [Merge(pattern='up.weight', dim=0), Merge(pattern='down.weight', dim=1)]
    """

    pattern: Text
    dim: int

    def _check(self) -> None:
        compile_pattern(self.pattern)

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf] | None:
        # The format's reader acts on this rule. Returning None would report it as having matched nothing.
        return list(leaves)
