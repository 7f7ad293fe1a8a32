"""How a backend shows a tensor that is stored as several others, such as a quantized weight as codes and scales."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from hyperpar.dtypes import Array
from hyperpar.errors import MismatchError, PlatformError
from hyperpar.layout import Box, Shape
from hyperpar.platform.views import Fill, TensorView

_SHOWN_DIFFERENCES = 3


class Outline(TensorView):
    """A tensor's shape, shards and identity, without its data. It is never a leaf of a state."""

    def __init__(self, shape: Shape, dtype: str, boxes: tuple[Box, ...], identity: Hashable) -> None:
        self.shape = shape
        self.dtype = dtype
        self.boxes = boxes
        self.identity = identity

    def read(self, box: Box) -> Array:
        raise PlatformError("the outline of a tensor has no data to read")

    def load(self, fill: Fill) -> Any:
        raise PlatformError("the outline of a tensor has no memory to load into")


@dataclass(frozen=True, eq=False)
class Encoding:
    """A child of a `Branch`, which says that the other children together make one tensor, and how.

    It is saved as a plain value. A load does not restore it, but is refused if the stored one differs.

    Args:
        settings: What gives the other children their meaning, such as a block size. A load compares the keys that both
            sides have. The key `sharding` says how the children are cut, if they fit only one layout. It is `None` on
            a rank that holds none of the tensor, and then nothing is saved or compared.
        tensor: The outline of the tensor that they make, by which an optimizer finds its parameter's name.
    """

    settings: Mapping[str, str] | None
    tensor: TensorView

    def text(self) -> str:
        """The value that is stored."""
        return json.dumps(self.settings)

    def check_same(self, stored_text: Any) -> None:
        """Raises `MismatchError` unless the stored parts mean the same as the target's."""
        own = self.settings or {}
        stored = _parse(stored_text)
        differing = [key for key in own if key in stored and stored[key] != own[key]]
        if differing == ["sharding"]:
            raise MismatchError(
                f"its parts cannot be resharded: they were saved {stored['sharding']}, and the state wants them "
                f"{own['sharding']}. Load it on the layout that saved it, or leave the tensor out with ignore="
            )
        if differing:
            shown = [f"{key} is {stored[key]}, not {own[key]}" for key in differing[:_SHOWN_DIFFERENCES]]
            raise MismatchError(
                f"the stored tensor is encoded in another way than the state's: its {'; '.join(shown)}. Build the "
                "state's tensor with the settings of the saved one"
            )


def _parse(stored_text: Any) -> Mapping[str, Any]:
    try:
        stored = json.loads(stored_text)
    except (TypeError, ValueError):
        stored = None
    if not isinstance(stored, dict):
        raise MismatchError(f"expected the description of a tensor's encoding, found {stored_text!r:.80}")
    return stored
