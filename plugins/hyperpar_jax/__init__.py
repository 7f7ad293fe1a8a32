"""hyperpar's JAX backend. Importing this module does not import JAX."""

import re

from hyperpar.platform import Backend, Platform, hookimpl

# Orbax stores the array of an NNX variable under `.value`. A random key's two parts follow that.
_VARIABLE_SUFFIX = re.compile(r"(\.value)+(?=(\.key_data|\.key_impl)?$)")


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend("jax", ("jax", "jaxlib", "flax", "optax"), _create, unwrap_name=_unwrap_name)


def _unwrap_name(name: str) -> str:
    return _VARIABLE_SUFFIX.sub("", name)


def _create() -> Platform:
    from hyperpar_jax.platform import JaxPlatform

    return JaxPlatform()
