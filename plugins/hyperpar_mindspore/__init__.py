"""hyperpar's MindSpore backend. Importing this module does not import MindSpore."""

import os

from hyperpar.platform import Backend, Launch, Platform, hookimpl

_LOOPBACK = "127.0.0.1"


@hookimpl
def hyperpar_backend() -> Backend:
    """Declares the backend."""
    return Backend(
        name="mindspore",
        modules=("mindspore",),
        create=_create,
        service="hyperpar_mindspore.service",
        variables=job_variables,
        import_time_variables=("MS_*", "GLOG_*", "ASCEND_*"),
        device_list_variables=("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    )


def job_variables(launch: Launch) -> dict[str, str]:
    """Works out the variables that msrun would set for a worker.

    Args:
        launch: The worker's place in the job, with the scheduler's host and port.

    Returns:
        The variables. Where one only tunes MindSpore, a value that the user has set is kept.
    """
    variables = {
        "MS_WORKER_NUM": str(launch.world_size),
        "MS_SCHED_HOST": str(launch.host),
        "MS_SCHED_PORT": str(launch.port),
        "MS_ROLE": "MS_WORKER",
        # MindSpore takes a numeric id as the rank.
        "MS_NODE_ID": str(launch.rank),
    }
    # The launcher watches the ranks. With heartbeats, rank 0's exit would abort those that finish later.
    defaults = {"MS_DISABLE_HEARTBEAT": "1"}
    if launch.host == _LOOPBACK:
        # MindSpore's own pause of 3 to 5 s between polls suits large clusters.
        defaults["MS_RETRY_INTERVAL_LOWER"] = "0"
        defaults["MS_RETRY_INTERVAL_UPPER"] = "1"
        defaults["MS_WORKER_IP"] = _LOOPBACK
    for name, default in defaults.items():
        variables[name] = os.environ.get(name, default)
    return variables


def _create() -> Platform:
    from hyperpar_mindspore.platform import MindSporePlatform

    return MindSporePlatform()
