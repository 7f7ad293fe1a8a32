"""What a plugin needs to add a format."""

from hyperpar.checkpoint.foreign import Export, Format
from hyperpar.checkpoint.source import Part, Source, StoredTensor
from hyperpar.storage import Storage

__all__ = ["Export", "Format", "Part", "Source", "Storage", "StoredTensor"]
