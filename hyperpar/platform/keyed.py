"""For shards that carry the name of their whole tensor, whatever the state's containers call them on this rank."""

from abc import abstractmethod
from collections.abc import Sequence

from hyperpar.platform.views import Branch, TensorView


class KeyedBranch(Branch):
    """A branch whose children are named by their keys alone: those replace the branch's own key in its container."""

    __slots__ = ()


class KeyedView(TensorView):
    """A child of a `KeyedBranch` that may have the same name as others, as layers that are stored stacked do."""

    @abstractmethod
    def joined(self, others: Sequence["KeyedView"]) -> TensorView:
        """One view of the shards of this view and of the others, which loads them all in place.

        Raises:
            InvalidValueError: They are not parts of one tensor.
        """
