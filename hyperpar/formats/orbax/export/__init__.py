"""Exports to Orbax. `planning` is the place to start reading."""
