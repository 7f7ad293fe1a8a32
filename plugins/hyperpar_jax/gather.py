"""The byte gather: an XLA all-gather over one device of each member."""

import threading
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hyperpar.dtypes import Array
from hyperpar.errors import PlatformError, name_ranks
from hyperpar.platform import gather_padded
from hyperpar_jax import internals


class Gatherer:
    """Gathers among fixed ranks. It keeps its programs, so each width is compiled once."""

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        first_devices = {device.process_index: device for device in reversed(jax.devices())}
        self._ranks, self._timeout = ranks, timeout
        self._mesh = Mesh(np.array([first_devices[rank] for rank in ranks]), ("ranks",))
        self._rows = NamedSharding(self._mesh, PartitionSpec("ranks"))  # type: ignore[no-untyped-call]
        self._device = first_devices[jax.process_index()]
        self._programs: dict[int, Any] = {}

    def __call__(self, data: bytes) -> list[bytes]:
        """XLA's wait takes no time limit and ignores Ctrl-C, so it gets a thread. The caller waits, keeping order."""
        outcome: futures.Future[list[bytes]] = futures.Future()

        def work() -> None:
            try:
                outcome.set_result(self._gather(data))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="hyperpar-gather", daemon=True).start()
        try:
            return outcome.result(min(self._timeout, threading.TIMEOUT_MAX))
        except futures.TimeoutError:
            raise PlatformError(
                f"a gather among {name_ranks(self._ranks)} did not finish in {self._timeout:g} s; "
                "every one of them must make the same calls, in the same order"
            ) from None

    def _gather(self, data: bytes) -> list[bytes]:
        try:
            # The program may have set a mesh of its own, or forbidden transfers.
            with jax.set_mesh(self._mesh), jax.transfer_guard("allow"):
                return gather_padded(data, self._gather_equal)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # a failed transfer to the host is a ValueError
            raise PlatformError(
                f"a gather among {name_ranks(self._ranks)} failed; one of them has died, or did not make the same "
                f"call in time: {error}"
            ) from error

    def _gather_equal(self, row: Array) -> Array:
        shape = (len(self._ranks), row.size)
        if row.size not in self._programs:
            self._programs[row.size] = self._compile(shape)
        rows = internals.assemble(
            shape, row.dtype, self._rows, [row[None]], [self._device], weak_type=False, committed=True
        )
        return np.asarray(self._programs[row.size](rows).block_until_ready())

    def _compile(self, shape: tuple[int, int]) -> Any:
        if self._device.platform == "cpu" and not self._programs:
            # gloo gives its peers only 30 s to turn up for their first collective.
            internals.wait_at_coordinator(f"hyperpar {name_ranks(self._ranks)}", self._ranks, self._timeout)
        everywhere = NamedSharding(self._mesh, PartitionSpec())  # type: ignore[no-untyped-call]
        with jax.disable_jit(False):
            program = jax.jit(lambda rows: rows, out_shardings=everywhere)
            return program.lower(jax.ShapeDtypeStruct(shape, np.uint8, sharding=self._rows)).compile()  # type: ignore[no-untyped-call]
