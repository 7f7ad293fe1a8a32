"""The rules that `"auto"` stands for with Flax's standard layers. A conversion needs no JAX for this."""
