"""hyperpar's JAX backend. Importing this module does not import JAX."""

from hyperpar.platform import Backend, Platform, hookimpl


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend("jax", ("jax", "jaxlib", "flax", "optax"), _create)


def _create() -> Platform:
    from hyperpar_jax.platform import JaxPlatform

    return JaxPlatform()
