"""The files in which Orbax describes a pytree and a checkpoint."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.metadata import ContainerKind

TREE_FILE = "_METADATA"
CHECKPOINT_FILE = "_CHECKPOINT_METADATA"
STRINGS_FILE = "_strings.json"
ARRAYS_FILE = "array_metadatas/process_0"
COMMIT_FILE = "commit_success.txt"
MANIFEST = "manifest.ocdbt"
SHARDING_FILE = "_sharding"
SOURCE_FILE = "_hyperpar.json"
"""In an export, what the source called its tensors and values. Orbax takes no notice of it."""
INDEX_FILE = "_hyperpar.ocdbt"
"""In an export with items, it shows them to Orbax as one pytree too. hyperpar reads the items."""
_INDEX_FILES = (INDEX_FILE, MANIFEST, TREE_FILE, STRINGS_FILE, COMMIT_FILE)
AGGREGATE_FILE = "checkpoint"
"""Early releases of Orbax kept a pytree's structure, and some or all of its leaves, in this msgpack file."""

SEQUENCE_KEY = 1
DICT_KEY = 2

T = TypeVar("T")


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
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class CheckpointMetadata(msgspec.Struct):
    item_handlers: Any = None
    commit_timestamp_nsecs: Any = None
    custom_metadata: Any = None


class ArrayMetadata(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


def index_files(names: Collection[str]) -> Collection[str]:
    """The files that make a directory with these entries one pytree, if it is an export with items."""
    return _INDEX_FILES if INDEX_FILE in names else ()


def read_json(files: Files, name: str, schema: type[T]) -> T:
    return parse_json(files.whole(name), files.storage.path(name), schema)


def parse_json(data: bytes, path: str, schema: type[T]) -> T:
    """Orbax writes with Python's own module, so a user's loss may be there as `NaN`, which is not strictly JSON."""
    try:
        return msgspec.convert(json.loads(data), schema)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedError(f"{path} is damaged: {error}; download or copy it again") from None
