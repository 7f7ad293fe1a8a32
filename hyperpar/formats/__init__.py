"""Checkpoint formats, behind one reader and one writer interface. A plugin adds one with `hyperpar.formats.api`."""
