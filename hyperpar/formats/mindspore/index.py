"""What an export keeps of its source for hyperpar alone, in a place where MindSpore does not look.

MindSpore's names do not say which key a tensor was under, and its files have no place for an optimizer's settings.
"""

from typing import Any

import msgspec

INDEX_KEY = "hyperpar_index"
"""Its key among a file's annotations."""


class Index(msgspec.Struct, frozen=True, omit_defaults=True):
    """All its keys are the source's names."""

    tensors: dict[str, str] = {}
    """Each one's name in the file."""
    empty: dict[str, str] = {}
    """The dtype of each tensor of shape [0], which a `.ckpt` cannot tell from a scalar."""
    ties: dict[str, str] = {}
    values: dict[str, Any] = {}
    """Encoded."""
    optional: list[str] = []
    step: int | None = None
