"""Flax's msgpack files, and the names of its training states. Neither JAX nor Flax is needed."""
