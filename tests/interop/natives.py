"""Each framework's tensors, made and read with its own API so that no plugin vouches for itself.

`plain` makes an unsharded tensor, `split` one that is sharded along a dim, and `parts` lists what this process holds
as (dtype, offset, shape, bytes), given the offset at which a tensor that cannot tell was made.
"""

import numpy as np


def own_part(values, dim, rank, size):
    """(offset, array) of this rank's share, which is uneven or empty if it must be."""
    start, end = (values.shape[dim] * part // size for part in (rank, rank + 1))
    return [start if at == dim else 0 for at in range(values.ndim)], values.take(range(start, end), dim)


class Torch:
    def __init__(self):
        import torch
        import torch.distributed.tensor

        self.torch = torch

    def plain(self, values):
        bits = self.torch.tensor(list(values.tobytes()), dtype=self.torch.uint8)
        return bits.view(getattr(self.torch, values.dtype.name)).reshape(values.shape)

    def split(self, values, dim, rank, size):
        distributed = self.torch.distributed
        mesh = distributed.init_device_mesh("cpu", (size,))
        local = self.plain(own_part(values, dim, rank, size)[1])
        return distributed.tensor.DTensor.from_local(local, mesh, [distributed.tensor.Shard(dim)])

    def parts(self, tensor, offset):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        data = local.reshape(-1).view(self.torch.uint8).numpy().tobytes() if local.numel() else b""
        return [(str(local.dtype).removeprefix("torch."), offset, list(local.shape), data)]


class Jax:
    def __init__(self):
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_enable_x64", True)
        self.jax = jax

    def plain(self, values):
        return self.jax.device_put(values.copy(), self.jax.local_devices()[0])

    def split(self, values, dim, rank, size):
        jax = self.jax
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * dim, "x"))
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index].copy())

    def parts(self, tensor, offset):
        parts = []
        for shard in tensor.addressable_shards:
            start = offset if tensor.is_fully_addressable else [part.start or 0 for part in shard.index]
            parts.append((tensor.dtype.name, start, list(shard.data.shape), np.asarray(shard.data).tobytes()))
        return parts


class MindSpore:
    def __init__(self):
        import mindspore
        import mindspore.parallel

        self.ms = mindspore

    def plain(self, values):
        name = values.dtype.name
        if not name.startswith(("bfloat", "float8")):
            return self.ms.Tensor(values.copy())
        bits = values.copy().view(np.int16 if name == "bfloat16" else np.uint8)
        # On NumPy 2, the first call that passes the dtype by position raises SystemError.
        return self.ms.Tensor.from_numpy(bits).view(dtype=getattr(self.ms, name))

    def split(self, values, dim, rank, size):
        parameter = self.ms.Parameter(self.plain(own_part(values, dim, rank, size)[1]))
        axes = ["x" if at == dim else "None" for at in range(values.ndim)]
        parameter.layout = self.ms.parallel.Layout((size,), ("x",))(*axes)
        return parameter

    def parts(self, tensor, offset):
        name = str(tensor.dtype).lower().replace("float8e", "float8_e")
        if 0 in tensor.shape:
            return [(name, offset, list(tensor.shape), b"")]
        bits = tensor.view(dtype=self.ms.uint8) if name.startswith("float8") else tensor
        return [(name, offset, list(tensor.shape), bits.get_bytes())]


NATIVES = {"torch": Torch, "jax": Jax, "mindspore": MindSpore}
