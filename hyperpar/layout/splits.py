"""The arithmetic of DTensor's placements: which indices of a dim a rank holds."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from hyperpar.layout.box import Box


class Span(NamedTuple):
    """Consecutive indices of one dim."""

    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class Split(NamedTuple):
    """How one mesh axis cuts a dim: first into `factor` stripes, and then each stripe into `parts` parts."""

    axis: int
    parts: int
    kept: int
    """The number of the part of each stripe that this rank keeps."""
    factor: int
    """It is 1 for an ordinary `Shard`, and may be more for a strided one."""


def decode_order(splits: Sequence[Split]) -> list[Split]:
    """Reads the split factors of a dim as an order of cuts.

    FSDP over tensor parallel says that a later mesh axis cuts first by giving a factor equal to that axis's size.

    Args:
        splits: The splits of one dim, in the order of the mesh's axes.

    Returns:
        The splits in the order in which they cut, each with a factor of 1. If the factors describe no order, the
        splits as they were given.
    """
    ordered: list[Split] = []
    for split in reversed(splits):
        # The factor of a split at some position is the number of parts that the splits before it make.
        factor_by_position = [1]
        for earlier in ordered:
            factor_by_position.append(factor_by_position[-1] * earlier.parts)
        if split.factor not in factor_by_position:
            return list(splits)
        position = factor_by_position.index(split.factor)
        ordered.insert(position, Split(split.axis, split.parts, split.kept, factor=1))
    return ordered


def held_spans(length: int, splits: Sequence[Split]) -> list[Span]:
    """What this rank keeps of a dim of that length after each split in turn, in the order of the local tensor."""
    spans = [Span(0, length)] if length else []
    for split in splits:
        remaining = Span(0, total_length(spans))
        stripes = [_chunk(remaining, split.factor, number) for number in range(split.factor)]
        kept = [_chunk(stripe, split.parts, split.kept) for stripe in stripes]
        spans = _select(spans, kept)
    return spans


def held_lengths(length: int, splits: Sequence[Split]) -> set[int]:
    """How much of a dim the ranks keep, for those that keep any."""
    lengths = {length}
    for split in splits:
        choices = [[Split(split.axis, split.parts, kept, split.factor)] for kept in range(split.parts)]
        lengths = {total_length(held_spans(before, choice)) for before in lengths for choice in choices}
    return lengths - {0}


def total_length(spans: Sequence[Span]) -> int:
    return sum(span.length for span in spans)


def local_boxes(spans_by_dim: Sequence[Sequence[Span]]) -> dict[Box, Box]:
    """For each shard that the spans make, as a box of the global tensor, where it lies in the local tensor."""
    located_by_dim = [_end_to_end(spans) for spans in spans_by_dim]
    boxes = {}
    for located in product(*located_by_dim):
        size = tuple(span.length for span, _ in located)
        global_offset = tuple(span.start for span, _ in located)
        local_offset = tuple(local_start for _, local_start in located)
        boxes[Box(global_offset, size)] = Box(local_offset, size)
    return boxes


def _end_to_end(spans: Sequence[Span]) -> list[tuple[Span, int]]:
    """Each span, with where it starts when they are all laid end to end."""
    located = []
    local_start = 0
    for span in spans:
        located.append((span, local_start))
        local_start += span.length
    return located


def _chunk(span: Span, parts: int, number: int) -> Span:
    """One part of a span, cut as `torch.chunk` cuts: full parts come first, so the last may be short or empty."""
    full_length = (span.length + parts - 1) // parts
    skipped = min(full_length * number, span.length)
    return Span(span.start + skipped, min(full_length, span.length - skipped))


def _select(spans: Sequence[Span], windows: Sequence[Span]) -> list[Span]:
    """Lays the spans end to end, and returns the indices that the windows show. Neighbours are joined."""
    selected: list[Span] = []
    for window, (span, local_start) in product(windows, _end_to_end(spans)):
        low = max(window.start, local_start)
        high = min(window.end, local_start + span.length)
        if low >= high:
            continue
        shown = Span(span.start + low - local_start, high - low)
        if selected and selected[-1].end == shown.start:
            previous = selected.pop()
            shown = Span(previous.start, previous.length + shown.length)
        selected.append(shown)
    return selected
