"""The time of collectives."""

from typing import NamedTuple

import numpy as np

from hyperpar.planner.cost.columns import Column
from hyperpar.planner.hardware import Constants, Hardware

_LINK_LATENCY = 1e-5


class Network(NamedTuple):
    hardware: Hardware
    constants: Constants

    def gather(self, nbytes: Column, size: Column, stride: Column = 1) -> Column:
        """An all-gather or a reduce-scatter of `nbytes` in all, among `size` ranks that are `stride` apart.

        A ring enters a node through as many network ports as the group has members there, or through more where the
        node's devices share their ports.
        """
        local, nodes = self._spread(size, stride)
        ports = self.hardware.node_size * (local / self.hardware.node_size) ** self.constants.port_scaling
        bandwidth = np.where(nodes > 1, np.minimum(self._link, ports * self._port(nodes)), self._link)
        return (size > 1) * (nbytes * (size - 1) / size / bandwidth + self._latency(nodes))

    def exchange(self, nbytes: Column, size: Column, stride: Column) -> Column:
        """An all-to-all in which each rank sends `nbytes`."""
        local, nodes = self._spread(size, stride)
        seconds = np.maximum((local - 1) / self._link, (size - local) / self._port(nodes)) * nbytes / size
        return (size > 1) * (seconds + self._latency(nodes))

    def send(self, nbytes: Column, distance: Column, stages: int) -> Column:
        crosses = distance * stages > self.hardware.node_size
        return nbytes / np.where(crosses, self._port(1), self._link) + self.constants.send_seconds

    @property
    def _link(self) -> float:
        return self.hardware.link_gb_per_s * 1e9 * self.constants.link_efficiency

    def _port(self, nodes: Column) -> Column:
        slowdown = 1 + self.constants.congestion * np.log2(nodes)
        return self.hardware.network_gb_per_s * 1e9 * self.constants.network_efficiency / slowdown

    def _latency(self, nodes: Column) -> Column:
        return _LINK_LATENCY + self.constants.network_latency * np.log2(nodes)

    def _spread(self, size: Column, stride: Column) -> tuple[Column, Column]:
        local = np.clip(self.hardware.node_size / stride, 1, size)
        return local, size / local
