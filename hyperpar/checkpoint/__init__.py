"""Checkpoints that load into any layout. The public names are exported from `hyperpar`."""
