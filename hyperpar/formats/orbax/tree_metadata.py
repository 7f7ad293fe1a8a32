"""The files in which Orbax describes a pytree and a checkpoint."""

from typing import Any

import msgspec

from hyperpar.metadata import ContainerKind

TREE_FILE = "_METADATA"
CHECKPOINT_FILE = "_CHECKPOINT_METADATA"
STRINGS_FILE = "_strings.json"
ARRAYS_FILE = "array_metadatas/process_0"

SEQUENCE_KEY = 1
DICT_KEY = 2


class Key(msgspec.Struct):
    key: str | int
    key_type: int = DICT_KEY

    @property
    def level(self) -> tuple[ContainerKind, Any]:
        """The key as one level of an origin's path."""
        is_index = self.key_type == SEQUENCE_KEY and str(self.key).isdecimal()
        return ("list", int(self.key)) if is_index else ("dict", str(self.key))


class ValueMetadata(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class LeafMetadata(msgspec.Struct):
    key_metadata: list[Key]
    value_metadata: ValueMetadata

    @property
    def name(self) -> str:
        return ".".join(str(key.key) for key in self.key_metadata)


class TreeMetadata(msgspec.Struct):
    tree_metadata: dict[str, LeafMetadata]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


class CheckpointMetadata(msgspec.Struct):
    item_handlers: Any = None


class ArrayMetadata(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None
