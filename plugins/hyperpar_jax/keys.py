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
    """Takes a key apart.

    Args:
        key: A typed PRNG key, an array of them, or a `ShapeDtypeStruct` that stands for either.
        cell: Identifies the mutable object that holds the key, if there is one. See `ArrayView`.

    Returns:
        A branch with the children `key_data` and `key_impl`.
    """
    generator, bits_shape = _describe(key.dtype)
    data: Any
    if isinstance(key, jax.ShapeDtypeStruct):
        shape = (*key.shape, *bits_shape)
        data = jax.ShapeDtypeStruct(shape, "uint32", sharding=concrete_sharding(key))  # type: ignore[no-untyped-call]
    else:
        data = jax.random.key_data(key)

    def rebuild(loaded: dict[Any, Any]) -> Any:
        bits = loaded["key_data"]
        stored_name = loaded["key_impl"]
        # A partial load hands back the view of what it left out.
        if isinstance(bits, ArrayView):
            return key
        # A generator that the program has defined cannot be looked up by its name.
        stored_generator = generator if stored_name == str(generator) else stored_name
        try:
            return jax.random.wrap_key_data(bits, impl=stored_generator)
        except (TypeError, ValueError) as error:
            raise InvalidValueError(
                f"cannot make a PRNG key for the stored generator {stored_name!r}: {error}"
            ) from error

    return Branch({"key_data": ArrayView(data, cell), "key_impl": str(generator)}, rebuild)


@lru_cache(maxsize=16)
def _describe(dtype: Any) -> tuple[Any, Shape]:
    """A key dtype's generator, and the shape of one key's bits. Tracing reveals both without making a key."""
    generators = []

    def unwrap(key: jax.Array) -> jax.Array:
        generators.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    one_key = jax.ShapeDtypeStruct((), dtype)  # type: ignore[no-untyped-call]
    bits = jax.eval_shape(unwrap, one_key)
    return generators[0], bits.shape
