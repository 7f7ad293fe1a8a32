"""What a plugin needs to add a format."""

from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.reader import Part, Reader
from hyperpar.formats.registry import Export, Format
from hyperpar.formats.source import Source
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.storage import Storage

__all__ = [
    "Export",
    "ExportPlan",
    "ExportRequest",
    "Format",
    "Metadata",
    "Part",
    "Reader",
    "Source",
    "Storage",
    "StoredTensor",
]
