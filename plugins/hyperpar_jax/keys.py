"""Typed PRNG keys, stored as their bits and the name of their generator."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import jax

from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform import Branch
from hyperpar_jax.arrays import ArrayView
from hyperpar_jax.shardings import concrete_sharding


def expand_key(key: Any, cell: Hashable | None = None) -> Branch:
    generator, trailing = _describe(key.dtype)
    if isinstance(key, jax.ShapeDtypeStruct):
        data: Any = jax.ShapeDtypeStruct((*key.shape, *trailing), "uint32", sharding=concrete_sharding(key))  # type: ignore[no-untyped-call]
    else:
        data = jax.random.key_data(key)

    def rebuild(loaded: dict[Any, Any]) -> Any:
        stored, bits = loaded["key_impl"], loaded["key_data"]
        if isinstance(bits, ArrayView):  # left out of a partial load
            return key
        try:
            return jax.random.wrap_key_data(bits, impl=generator if stored == str(generator) else stored)
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"cannot make a PRNG key for the stored generator {stored!r}: {error}") from error

    return Branch({"key_data": ArrayView(data, cell), "key_impl": str(generator)}, rebuild)


@lru_cache(maxsize=16)
def _describe(dtype: Any) -> tuple[Any, Shape]:
    """A key dtype's generator, and the shape of one key's bits. Tracing reveals both without making a key."""
    generators = []

    def unwrap(key: jax.Array) -> jax.Array:
        generators.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape  # type: ignore[no-untyped-call]
    return generators[0], shape
