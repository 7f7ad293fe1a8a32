"""Turns a process-group tree into a `jax.sharding.Mesh`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from hyperpar.dtypes import Array
from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.groups import ProcessGroupConfig
from hyperpar.layout import Shape
from hyperpar.platform import Group, ProcessGroups

LOCAL_AXIS = "local"


def build_groups(config: ProcessGroupConfig) -> ProcessGroups:
    """Lays a tree over the job's devices. It does not communicate.

    Args:
        config: A tree that counts either devices or processes. For the latter, the mesh gets a last axis over each
            process's devices.

    Returns:
        The mesh, and this process's group for each node of the tree.

    Raises:
        InvalidValueError: If the tree fits neither the devices nor the processes, or takes the last axis's name.
    """
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    resolved = _resolve(config, devices)
    axes = dict(resolved.mesh_axes())
    devices_per_position = len(devices) // prod(axes.values())
    if devices_per_position > 1:
        if LOCAL_AXIS in resolved.group_names():
            raise InvalidValueError(
                f"a tree that counts processes gets a mesh axis {LOCAL_AXIS!r} over each process's devices, but one "
                "of its groups has that name; rename the group"
            )
        axes[LOCAL_AXIS] = devices_per_position

    ranks_by_position = [device.process_index for device in devices[::devices_per_position]]
    groups = {}
    for name in resolved.group_names():
        ranks = _ranks_of_group(resolved, name, ranks_by_position)
        groups[name] = Group(name, ranks, _axis_names_of_group(resolved, name, list(axes)))
    mesh = jax.sharding.Mesh(arrange(devices, tuple(axes.values())), tuple(axes))
    return ProcessGroups(resolved, groups, mesh)


def arrange(devices: Sequence[Any], shape: Shape) -> Array:
    """JAX's order for the interconnect, if it leaves each position with the same process; otherwise the given order."""
    # JAX raises one of these for a shape that it cannot fit, or for several TPU slices.
    with suppress(NotImplementedError, ValueError, AssertionError):
        fitted: Array = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        fitted_ranks = [device.process_index for device in fitted.flat]
        given_ranks = [device.process_index for device in devices]
        if fitted_ranks == given_ranks:
            return fitted
    return np.array(devices).reshape(shape)


def _resolve(config: ProcessGroupConfig, devices: Sequence[Any]) -> ProcessGroupConfig:
    """Fills in the tree's sizes for the number of devices, or failing that for the number of processes."""
    device_counts = Counter(device.process_index for device in devices)
    try:
        return config.resolve(len(devices))
    except HyperparError as error:
        are_processes_alike = len(set(device_counts.values())) == 1
        if are_processes_alike:
            with suppress(HyperparError):
                return config.resolve(len(device_counts))
        raise InvalidValueError(
            f"{error}. In JAX a tree counts the job's devices ({len(devices)}), or its processes "
            f"({len(device_counts)}) if they all have as many devices"
        ) from error


def _axis_names_of_group(config: ProcessGroupConfig, name: str, mesh_axes: list[str]) -> str | tuple[str, ...]:
    """What `jax.lax.psum` takes for a node: a leaf's own name, or the names of a parent's leaves."""
    leaves = tuple(sorted(config.leaves_of(name), key=mesh_axes.index))
    return name if leaves == (name,) else leaves


def _ranks_of_group(config: ProcessGroupConfig, name: str, ranks_by_position: Sequence[int]) -> tuple[int, ...]:
    """The processes that a node's groups of devices link to this one, directly or through other processes.

    A process may have devices in several such groups. Following all the links gives every member the same answer.
    """
    unreached = []
    for positions in config.rank_groups(name):
        unreached.append({ranks_by_position[position] for position in positions})
    reached = {jax.process_index()}
    while True:
        linked = [ranks for ranks in unreached if not reached.isdisjoint(ranks)]
        if not linked:
            return tuple(sorted(reached))
        unreached = [ranks for ranks in unreached if reached.isdisjoint(ranks)]
        reached.update(*linked)
