"""Stage 2: load PyTorch's checkpoint with every tensor's last dim split four ways, and save it."""

import sys

import gpt2
import jax
from jax.sharding import NamedSharding, PartitionSpec

import hyperpar as hp

folder, work = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
platform = hp.init("jax")
mesh = platform.build_groups(hp.ProcessGroupConfig.flat(tp=-1)).mesh


def target(shape):
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * (len(shape) - 1), "tp"))
    return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)


params = {name: target(shape) for name, shape in gpt2.parameter_shapes(folder).items()}
params[gpt2.HEAD] = params[gpt2.EMBEDDING]

state = hp.load(f"{work}/1-torch", {"model": params})
hp.save(f"{work}/2-jax", state)

gpt2.report(work, state["model"][gpt2.SHOWN], gpt2.saved(f"{work}/2-jax"))
platform.stop()
