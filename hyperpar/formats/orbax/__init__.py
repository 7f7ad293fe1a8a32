"""Orbax checkpoints, through TensorStore and without JAX."""
