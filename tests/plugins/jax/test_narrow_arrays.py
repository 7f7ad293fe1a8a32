"""Arrays whose elements JAX packs into bytes, and NumPy does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.testing.tensors import random_values

UNPACKED = [name for name, info in dtypes.DTYPES.items() if info.feature and name not in dtypes.PACKED]


@pytest.mark.parametrize("dtype", UNPACKED)
def test_jax_arrays_are_exact_on_other_devices(tmp_path, dtype):
    def placed(array, count, spec):
        return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()[:count]), ("x",)), spec))

    values = random_values((12, 6), dtype)
    hp.save_async(tmp_path, {"w": placed(values, 4, P("x")), "scalar": jnp.asarray(values[0, 1])}).result()
    target = {"w": placed(np.zeros_like(values), 2, P(None, "x")), "scalar": jnp.zeros((), values.dtype)}
    loaded = hp.load(tmp_path, target)
    assert np.asarray(loaded["w"]).tobytes() == values.tobytes()
    assert np.asarray(loaded["scalar"]).tobytes() == values[0, 1].tobytes()
    np.testing.assert_array_equal(loaded["w"].astype("float32"), values.astype("float32"))
