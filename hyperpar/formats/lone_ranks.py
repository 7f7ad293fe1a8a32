"""Says so when a file that opens by itself is only one rank's part of a checkpoint."""

from dataclasses import replace

from hyperpar.formats.reader import Reader


def as_one_ranks_slice(reader: Reader, directory: str) -> Reader:
    """The same reader, with a note that points to the whole checkpoint."""
    metadata = reader.metadata
    note = f"{metadata.location} is one rank's slice of a checkpoint; for whole tensors, open the directory {directory}"
    reader.metadata = replace(metadata, notes=(*metadata.notes, note))
    return reader
