"""One process with two devices, against Orbax."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from measuring import Contender, Floor, Hyperpar, compete
from workloads import WORKLOADS

import hyperpar as hp

jax.config.update("jax_num_cpu_devices", 2)
hp.init("jax")
SHAPES, MESH = WORKLOADS[sys.argv[1]], Mesh(np.array(jax.devices()), ("x",))


def abstract(dim: int) -> dict[str, Any]:
    shardings = [NamedSharding(MESH, PartitionSpec(*[None] * along, "x")) for along in (0, dim)]
    return {
        name: jax.ShapeDtypeStruct(shape, np.float32, sharding=shardings[len(shape) > 1])
        for name, shape in SHAPES.items()
    }


generator, TARGETS = np.random.default_rng(0), (abstract(0), abstract(1))
STATE = {
    name: jax.device_put(generator.random(target.shape, np.float32), target.sharding)
    for name, target in TARGETS[0].items()
}


class Orbax(Contender):
    """TensorStore, which it writes with, calls fsync by default."""

    def __init__(self) -> None:
        self._checkpointer = ocp.StandardCheckpointer()

    def save(self, path: Path) -> None:
        self.start_save(path)()

    def load(self, path: Path, columns: bool) -> Any:
        return jax.block_until_ready(self._checkpointer.restore(path, TARGETS[columns]))

    def start_save(self, path: Path) -> Callable[[], object]:
        self._checkpointer.save(path, STATE)
        return self._checkpointer.wait_until_finished


def check(loaded: dict[str, Any]) -> None:
    name = next(iter(SHAPES))
    if not (loaded[name] == STATE[name]).all():
        raise SystemExit(f"{name} did not load as it was saved")


shards = [np.asarray(shard.data) for array in STATE.values() for shard in array.addressable_shards]
contenders = {"floor": Floor(shards, 0, new_buffers=True), "hyperpar": Hyperpar(STATE, *TARGETS), "peer": Orbax()}
compete(contenders, check, new_bytes=sum(shard.nbytes for shard in shards))
