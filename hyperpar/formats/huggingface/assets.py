"""The files that go with a model's weights: its config, its tokenizer, and its own code."""

import re

from hyperpar.formats.files import Files
from hyperpar.storage import Storage

_ASSET = re.compile(
    r"(\w+_)?config\.json|(\w+_)?tokenizer[\w.]*|(special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|(modeling|configuration|tokenization|(\w+_)?processing)_\w+\.py|bpe\.codes"
    r"|vocab[\w-]*\.\w+|merges\.txt|chat_template\.\w+|[\w.]+\.(model|tiktoken|spm)"
)


def read_assets(storage: Storage) -> dict[str, bytes]:
    """The contents of each such file in a directory; nothing if the path is no directory."""
    if storage.kind() != "directory":
        return {}
    files = Files(storage)
    names = [name for name in storage.names() if _ASSET.fullmatch(name)]
    return {name: files.whole(name) for name in names if storage.child(name).kind() == "file"}
