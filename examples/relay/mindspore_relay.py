"""Stage 3: load JAX's checkpoint with every tensor cut in two, by rows where they divide evenly, and save it."""

import sys

import gpt2
import mindspore as ms
import numpy as np
from mindspore.parallel import Layout

import hyperpar as hp

folder, work = sys.argv[1:]
platform = hp.init("mindspore")
layout = Layout((2,), ("tp",))


def target(name, shape):
    split = 0 if shape[0] % 2 == 0 else 1
    local_shape = [length // 2 if dim == split else length for dim, length in enumerate(shape)]
    parameter = ms.Parameter(ms.Tensor(np.zeros(local_shape, np.float32)), name=name)
    parameter.layout = layout(*["tp" if dim == split else "None" for dim in range(len(shape))])
    return parameter


params = {name: target(name, shape) for name, shape in gpt2.parameter_shapes(folder).items()}
params[gpt2.HEAD] = params[gpt2.EMBEDDING]

state = hp.load(f"{work}/2-jax", {"model": params})
hp.save(f"{work}/3-mindspore", state)

gpt2.report(work, state["model"][gpt2.SHOWN], gpt2.saved(f"{work}/3-mindspore"))
platform.stop()
