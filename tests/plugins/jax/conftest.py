"""Gives this process several CPU devices, before any test starts JAX's backend."""

from contextlib import suppress

with suppress(ModuleNotFoundError):  # the top-level conftest decides what a missing JAX means
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
