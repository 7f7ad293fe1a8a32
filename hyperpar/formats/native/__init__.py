"""hyperpar's own checkpoint format, as specified in docs/format.md."""
