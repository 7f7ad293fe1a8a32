"""Takes from a tree the values that Orbax cannot hold, and refuses the tensors that it cannot."""

import re
from collections import Counter

from hyperpar import dtypes
from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.orbax.arrays import tensorstore
from hyperpar.formats.orbax.export.leaves import (
    Leaf,
    Tensor,
    Tree,
    Value,
    is_json,
    pieces,
    value_type,
    with_whole_lists,
)
from hyperpar.formats.orbax.export.writing import array_of, orbax_leaves
from hyperpar.formats.orbax.tree_metadata import (
    AGGREGATE_FILE,
    ARRAYS_FILE,
    CHECKPOINT_FILE,
    COMMIT_FILE,
    INDEX_FILE,
    MANIFEST,
    SHARDING_FILE,
    SOURCE_FILE,
    STRINGS_FILE,
    TREE_FILE,
)
from hyperpar.formats.pytree_outlines import Kind, TreePath, name_of
from hyperpar.metadata import Metadata
from hyperpar.platform import codec

_MAX_FILE_NAME_BYTES = 255
_OWN_FILES = {
    *(CHECKPOINT_FILE, COMMIT_FILE, SHARDING_FILE, SOURCE_FILE, STRINGS_FILE, TREE_FILE),
    *(AGGREGATE_FILE, ARRAYS_FILE.partition("/")[0], INDEX_FILE, MANIFEST),
}
_ARRAY_FILE = re.compile(r"\.zarray|[\d.]+")


def has_dtype(dtype: str) -> bool:
    """Whether the installed TensorStore has a dtype. Later releases have more."""
    return hasattr(tensorstore(), dtype)


def storable(metadata: Metadata, tree: Tree, kind: Kind) -> Tree:
    """The leaves that an item of this kind holds.

    Raises:
        UnsupportedFormatError: If an array's name cannot be that of a folder.
    """
    if kind in (Kind.JSON, Kind.GRAIN):
        return with_whole_lists({path: leaf for path, leaf in tree.items() if _fits_json(leaf, path, kind)})

    kept = {path: leaf for path, leaf in tree.items() if not isinstance(leaf, Value) or _fits_tree(leaf)}
    is_one_array = kind is not Kind.TREE
    stored = [(name_of(path), leaf) for path, leaf in orbax_leaves(kept) if path or not is_one_array]
    counts = Counter(name for name, _ in stored)
    arrays = {name for name, leaf in stored if array_of(metadata, leaf) is not None}
    unfit_values = set()
    for name, leaf in stored:
        if counts[name] == 1 and (name not in arrays or _can_be_folder(name, arrays)):
            continue
        if isinstance(leaf, Value) and leaf.name is not None:
            unfit_values.add(leaf.name)
        elif isinstance(leaf, Tensor) or name in arrays:
            raise UnsupportedFormatError(
                f"Orbax keeps each array in a folder of its name, which {name!r:.300} cannot be; "
                "give it another name with a rule, or leave it out"
            )
    return with_whole_lists(
        {path: leaf for path, leaf in kept.items() if not (isinstance(leaf, Value) and leaf.name in unfit_values)}
    )


def _fits_json(leaf: Leaf, path: TreePath, kind: Kind) -> bool:
    if not isinstance(leaf, Value):
        return False
    is_loader_state = kind is Kind.GRAIN and not path and isinstance(leaf.value, bytes)
    return is_loader_state or is_json(leaf.value)


def _fits_tree(leaf: Value) -> bool:
    for _, piece in pieces(leaf.value):
        piece_type = value_type(piece)
        if piece_type is None or (piece_type == "np.ndarray" and not _has_array_type(piece.dtype.name)):
            return False
    return True


def _has_array_type(dtype: str) -> bool:
    return has_dtype(dtype) and dtype not in dtypes.PACKED


def _can_be_folder(name: str, arrays: set[str]) -> bool:
    """A slash makes a folder within another, which must not be where that one has a file."""
    parts = name.split("/")
    if parts[0] in _OWN_FILES or "\0" in name or not codec.is_unicode(name):
        return False
    for depth, part in enumerate(parts):
        is_invalid = part in ("", ".", "..") or part.endswith(".__lock") or len(part.encode()) > _MAX_FILE_NAME_BYTES
        if is_invalid or ("/".join(parts[:depth]) in arrays and _ARRAY_FILE.fullmatch(part)):
            return False
    return True
