"""Turns a process-group tree into a `jax.sharding.Mesh`."""

from collections import Counter
from collections.abc import Iterable, Sequence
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
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    resolved = _resolve(config, devices)
    axes = dict(resolved.mesh_axes())
    order = list(axes)
    devices_per_position = len(devices) // prod(axes.values())
    if devices_per_position > 1:
        if LOCAL_AXIS in resolved.group_names():
            raise InvalidValueError(
                f"a tree that counts processes gets a mesh axis {LOCAL_AXIS!r} over each process's devices, but one "
                "of its groups has that name; rename the group"
            )
        axes[LOCAL_AXIS] = devices_per_position
    owners = [device.process_index for device in devices[::devices_per_position]]
    groups = {}
    for name in resolved.group_names():
        teams = ({owners[position] for position in members} for members in resolved.rank_groups(name))
        leaves = tuple(sorted(resolved.leaves_of(name), key=order.index))
        groups[name] = Group(name, _connected(jax.process_index(), teams), name if leaves == (name,) else leaves)
    return ProcessGroups(resolved, groups, jax.sharding.Mesh(arrange(devices, tuple(axes.values())), tuple(axes)))


def arrange(devices: Sequence[Any], shape: Shape) -> Array:
    """JAX's order for the interconnect, if it leaves each position with the same process; otherwise the given order."""
    with suppress(NotImplementedError, ValueError, AssertionError):  # how JAX declines a shape or several TPU slices
        fitted: Array = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        if [device.process_index for device in fitted.flat] == [device.process_index for device in devices]:
            return fitted
    return np.array(devices).reshape(shape)


def _resolve(config: ProcessGroupConfig, devices: Sequence[Any]) -> ProcessGroupConfig:
    per_process = Counter(device.process_index for device in devices)
    try:
        return config.resolve(len(devices))
    except HyperparError as error:
        if len(set(per_process.values())) == 1:
            with suppress(HyperparError):
                return config.resolve(len(per_process))
        raise InvalidValueError(
            f"{error}. In JAX a tree counts the job's devices ({len(devices)}), or its processes "
            f"({len(per_process)}) if they all have as many devices"
        ) from error


def _connected(rank: int, teams: Iterable[set[int]]) -> tuple[int, ...]:
    """The processes that `rank` reaches through teams that share a member, so that all of them get one answer."""
    reached, remaining = {rank}, list(teams)
    while touching := [team for team in remaining if not reached.isdisjoint(team)]:
        remaining = [team for team in remaining if reached.isdisjoint(team)]
        reached.update(*touching)
    return tuple(sorted(reached))
