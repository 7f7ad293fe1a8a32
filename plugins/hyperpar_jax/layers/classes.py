"""Narrows a kernel's layouts down by its layer's class. NNX has objects, and Linen names a layer after its class."""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from hyperpar.checkpoint.rules import TensorSource
from hyperpar.platform.registry import unwrap_name
from hyperpar.platform.trainable import Trainable
from hyperpar_jax.layers.layouts import Kind, Layout
from hyperpar_layers.names import below, last_part, parent_of

_KINDS = {
    "Dense": (Kind.DENSE,),
    "DenseGeneral": (Kind.DENSE,),
    "Conv": (Kind.CONV,),
    "ConvTranspose": (Kind.ADJOINT_CONV, Kind.FLIPPED_CONV),
    # PyTorch has no such layers.
    "ConvLocal": (),
    "Einsum": (),
}
_LINEN_NAMES = {"Linear": "Dense", "LinearGeneral": "DenseGeneral"}
_AUTOMATIC_NAME = re.compile(rf"(?:Scan|Vmap|Checkpoint|Jit)*({'|'.join(_KINDS)})_\d+")


class LayerClass(NamedTuple):
    name: str
    """As in Linen."""
    module: Any = None
    """The NNX module, if the state holds it."""

    @property
    def is_covered(self) -> bool:
        return bool(_KINDS[self.name])

    def narrow(self, layouts: Sequence[Layout], dim_count: int) -> list[Layout]:
        """Keeps those that a layer of this class can have, if its kernel has that many dims."""
        kinds = _KINDS[self.name]
        if self.module is not None and self.name == "ConvTranspose":
            kinds = (Kind.ADJOINT_CONV if self.module.transpose_kernel else Kind.FLIPPED_CONV,)
        of_kind = [layout for layout in layouts if layout.kind in kinds]
        # The user's earlier rules may have changed the number of dims.
        return [layout for layout in of_kind if self._has_dims(layout, dim_count - layout.stack_count)] or of_kind

    def _has_dims(self, layout: Layout, own_count: int) -> bool:
        if self.name == "Dense":
            return own_count == 2
        if self.module is None:
            return True
        if self.name == "DenseGeneral":
            input_count = len(self.module.in_features)
            return layout.input_count == input_count and own_count == input_count + len(self.module.out_features)
        return own_count == len(self.module.kernel_size) + 2


def class_of(kernel: TensorSource) -> LayerClass | None:
    """The class of the layer that has this kernel, if anything tells."""
    module_name = parent_of(unwrap_name(kernel.name))
    module = _nnx_module(kernel, module_name)
    dotted_names = kernel.class_names if module is None else map(_dotted_name, type(module).__mro__)
    for dotted_name in dotted_names:
        name = _LINEN_NAMES.get(last_part(dotted_name), last_part(dotted_name))
        if dotted_name.startswith("flax.") and name in _KINDS:
            return LayerClass(name, module)
    automatic = _AUTOMATIC_NAME.fullmatch(last_part(module_name))
    return None if automatic is None else LayerClass(automatic[1])


def _nnx_module(kernel: TensorSource, module_name: str) -> Any:
    if kernel.holder is None or "flax.nnx" not in sys.modules:
        return None
    from hyperpar_jax import nnx, pytrees

    holder_name, value = kernel.holder
    if isinstance(value, Trainable):  # it lists the variables alone
        value = value.model
        for part in filter(None, below(holder_name, module_name).split(".")):
            children = pytrees.children_of(value) or {}
            value = next((child for key, child in children.items() if str(key) == part), None)
    elif holder_name != module_name:
        return None
    return value if nnx.is_module(value) else None


def _dotted_name(layer_class: type) -> str:
    return f"{layer_class.__module__}.{layer_class.__name__}"
