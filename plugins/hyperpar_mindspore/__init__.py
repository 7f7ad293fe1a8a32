"""hyperpar's MindSpore backend. Importing this module does not import MindSpore."""

import os

from hyperpar.platform import Backend, Launch, Platform, hookimpl


def job_variables(launch: Launch) -> dict[str, str]:
    """What msrun would set for a worker."""
    job = {
        "MS_WORKER_NUM": str(launch.world_size),
        "MS_SCHED_HOST": str(launch.host),
        "MS_SCHED_PORT": str(launch.port),
    }
    # The launcher watches the ranks. With heartbeats, rank 0's exit would abort those that finish later.
    defaults = {"MS_DISABLE_HEARTBEAT": "1"}
    if launch.host == "127.0.0.1":  # the default pause of 3 to 5 s between polls suits large clusters
        defaults |= {"MS_RETRY_INTERVAL_LOWER": "0", "MS_RETRY_INTERVAL_UPPER": "1", "MS_WORKER_IP": "127.0.0.1"}
    own = {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(launch.rank)}  # a numeric id becomes the rank
    return job | own | {name: os.environ.get(name, value) for name, value in defaults.items()}


def _create() -> Platform:
    from hyperpar_mindspore.platform import MindSporePlatform

    return MindSporePlatform()


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend("mindspore", ("mindspore",), _create, (), "hyperpar_mindspore.service", job_variables)
