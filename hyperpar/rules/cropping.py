"""A rule that hyperpar makes for itself, for layouts in which a file holds only one part of a tensor."""

from collections.abc import Sequence

from hyperpar.layout import Box
from hyperpar.rules.base import Rule
from hyperpar.rules.routes import LeafKind, MappedLeaf
from hyperpar.rules.transforms import MoveRuns


class Crop(Rule, frozen=True):
    """Stores only one box of each of some tensors, as if it were the whole. Their slots are cropped alike."""

    label: str
    boxes: dict[str, Box]
    """By the tensor's name in the state."""

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf]:
        return [self._cropped(leaf) for leaf in leaves]

    def _cropped(self, leaf: MappedLeaf) -> MappedLeaf:
        link = leaf.link
        box = self.boxes.get(leaf.name if link is None else link.model_prefix + link.parameter)
        if box is None or leaf.kind is LeafKind.ODD_SLOT or leaf.shape in (None, box.size):
            return leaf
        crops = [MoveRuns(dim, length, start) for dim, (start, length) in enumerate(zip(*box, strict=True))]
        return leaf.moved(box.size, *crops)
