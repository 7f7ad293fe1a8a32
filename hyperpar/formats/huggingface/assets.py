"""The files that go with a model's weights: its config, its tokenizer, and its own code."""

from hyperpar.formats.files import Files
from hyperpar.formats.unread import ASSET
from hyperpar.storage import Storage


def read_assets(storage: Storage) -> dict[str, bytes]:
    """The contents of each such file in a directory; nothing if the path is no directory."""
    if storage.kind() != "directory":
        return {}
    files = Files(storage)
    names = [name for name in storage.names() if ASSET.fullmatch(name)]
    return {name: files.whole(name) for name in names if storage.child(name).kind() == "file"}
