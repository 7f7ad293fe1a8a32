"""Divides a node's GPUs among its processes, before JAX has started a driver."""

import glob
import os
from collections.abc import Mapping

import jax

from hyperpar.platform import Launch

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_VISIBILITY_SETTINGS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


def own_gpus(launch: Launch) -> list[int] | None:
    """The `local_device_ids` for `jax.distributed.initialize`. None leaves the choice as it is."""
    is_chosen_by_setting = any(jax.config.values.get(name, "all") != "all" for name in _VISIBILITY_SETTINGS)
    if is_chosen_by_setting or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    return share_of_gpus(launch, _count_visible_gpus(), os.environ)


def share_of_gpus(launch: Launch, visible: int, environment: Mapping[str, str]) -> list[int] | None:
    """Gives each process of a node an equal share of its GPUs.

    Args:
        launch: What the launcher said about this rank.
        visible: The number of GPUs that this process can see.
        environment: This process's environment variables.

    Returns:
        The numbers of the GPUs that this process takes, or None for all of them.
    """
    slurm_shows_only_own = environment.get("SLURM_GPUS_PER_TASK") or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    if slurm_shows_only_own:
        return None
    # If the launcher does not say, there is one process for each GPU, as JAX itself assumes.
    process_count = launch.local_world_size or visible
    can_divide = 1 < process_count <= visible and launch.local_rank < process_count
    if not can_divide:
        return None
    share = visible // process_count
    first = launch.local_rank * share
    return list(range(first, first + share))


def _count_visible_gpus() -> int:
    """Does not ask a driver, since loading one would fix the choice of devices."""
    for variable in _VISIBILITY_VARIABLES:
        if variable in os.environ:
            listed = [item for item in os.environ[variable].split(",") if item.strip()]
            return len(listed)
    nvidia_devices = glob.glob("/dev/nvidia[0-9]*")
    return len(nvidia_devices or glob.glob("/sys/bus/pci/drivers/amdgpu/*:*"))
