"""One file of a larger checkpoint, which may be in any of the formats that keep tensors in a single file."""

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.reading import open_ckpt_file
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.safetensors_file import open_safetensors
from hyperpar.formats.tiles import TiledReader


def open_any_file(files: Files, name: str) -> TiledReader:
    reader = open_safetensors(files, name) or open_torch_file(files, name) or open_ckpt_file(files, name)
    if reader is None:
        found = f"starts with {files.head(name, 16)!r}" if files.open(name).size else "is empty, as if truncated"
        raise UnsupportedFormatError(f"{files.storage.path(name)} is in an unknown format: it {found}")
    return reader
