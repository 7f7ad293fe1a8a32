"""Views of the tensor subclasses, other than PyTorch's DTensor, that say which shards of a global tensor they hold."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyperpar.errors import InvalidValueError
from hyperpar.layout import MeshLayout
from hyperpar.platform import TensorView
from hyperpar_torch import internals, tensors
from hyperpar_torch.pieces import CutView, Piece, PiecesView

_EVEN_PLACEMENTS = ("Shard", "Replicate")
_UNSPLIT = -1
_BY_HAND = "describe its to_local() with hyperpar.Sharded"


def view(tensor: torch.Tensor) -> TensorView | None:
    """A view of this rank's shards, or None if the subclass does not describe any."""
    subclass = type(tensor)
    if internals.is_sharded_tensor(tensor):
        return _view_of_sharded_tensor(tensor)
    if hasattr(subclass, "__create_chunk_list__") and hasattr(subclass, "__get_tensor_shard__"):
        return _view_of_chunks(tensor)
    if _has_tensor_map(tensor):
        return LayoutView(tensor)
    return None


def as_optimizers_see(parameter: Any) -> torch.Tensor:
    """What an optimizer shapes its slots after. hyper-parallel hands it the local tensor of a DTensor."""
    seen: torch.Tensor = parameter.to_local() if _has_tensor_map(parameter) else parameter
    return seen


def _has_tensor_map(tensor: torch.Tensor) -> bool:
    subclass = type(tensor)
    has_own_layout = subclass.layout is not torch.Tensor.layout
    return has_own_layout and hasattr(subclass, "to_local") and hasattr(tensor.layout, "tensor_map")


def _view_of_sharded_tensor(tensor: Any) -> TensorView:
    pieces = [Piece(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in tensor.local_shards()]
    metadata = tensor.metadata()
    view = PiecesView(tensor, metadata.size, metadata.tensor_properties.dtype, pieces)
    # A rank without shards has no memory to tell ties by.
    view.identity = id(tensor)
    return view


def _view_of_chunks(tensor: Any) -> TensorView:
    """For a subclass that follows the protocol of PyTorch's distributed checkpoints."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    pieces = []
    for number, chunk in enumerate(tensor.__create_chunk_list__()):
        shard = tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, number))
        pieces.append(Piece(tuple(chunk.offsets), shard))
    view = PiecesView(tensor, tensor.size(), tensor.dtype, pieces)
    view.identity = id(tensor)
    return view


class LayoutView(CutView):
    """A tensor whose `layout` maps its dims to the axes of a mesh, as hyper-parallel's DTensor does."""

    def __init__(self, dtensor: Any) -> None:
        _check_is_even(dtensor)
        local = tensors.dense(dtensor.to_local())
        self._layout = _mesh_layout(dtensor.layout)
        shape = tuple(map(int, dtensor.shape))
        boxes = self._layout.boxes(shape, dist.get_rank() if dist.is_initialized() else 0)
        if boxes and boxes[0].size != local.shape:
            raise InvalidValueError(
                f"a DTensor of shape {list(shape)} should have a shard of shape {list(boxes[0].size)} on this rank, "
                f"found {list(local.shape)}; {_BY_HAND}"
            )

        def cut(tensor: torch.Tensor) -> Sequence[Piece]:
            return [Piece(box.offset, tensor) for box in boxes]

        super().__init__(dtensor, shape, local, cut)
        self.identity = (tensors.view(local).identity, self._layout)

    def mesh_layout(self) -> MeshLayout:
        return self._layout


def _check_is_even(dtensor: Any) -> None:
    """The tensor map says all there is to say only about even, contiguous shards."""
    if any(getattr(dtensor.layout, "partial", None) or ()):
        raise InvalidValueError("a DTensor with a Partial placement holds unreduced terms; call reduce_partial() first")
    for placement in getattr(dtensor, "placements", None) or ():
        if type(placement).__name__ not in _EVEN_PLACEMENTS or getattr(placement, "uneven_shard", False):
            raise InvalidValueError(f"expected even Shard or Replicate placements, found {placement!r}; {_BY_HAND}")


def _mesh_layout(layout: Any) -> MeshLayout:
    # Earlier releases call the mesh's shape a device matrix.
    sizes = tuple(layout.mesh_shape if hasattr(layout, "mesh_shape") else layout.device_matrix)
    tensor_map = []
    for entry in layout.tensor_map:
        axes = entry if isinstance(entry, tuple | list) else (entry,)
        tensor_map.append(tuple(axis for axis in axes if axis != _UNSPLIT))
    axis_names = getattr(layout, "alias_name", None) or [f"axis{axis}" for axis in range(len(sizes))]
    return MeshLayout(sizes, tuple(tensor_map), tuple(axis_names), tuple(map(int, layout.rank_list)))
