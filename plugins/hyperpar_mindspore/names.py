"""The parts that MindSpore's wrappers add to names. This module does not import MindSpore."""

WRAPPED_ATTRIBUTES = frozenset({"network", "_network", "_backbone", "_op"})
"""A wrapper keeps the real network in one of these attributes."""


def unwrap_name(name: str) -> str:
    """The name without those parts. The last part is a tensor's own name, so it stays."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPED_ATTRIBUTES), last])
