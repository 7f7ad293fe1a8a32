"""The environment variables that MindSpore takes a job from. Importing this module does not import MindSpore."""

import os

from hyperpar.platform import Launch

LOOPBACK = "127.0.0.1"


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
    if launch.host == LOOPBACK:
        # MindSpore's own pause of 3 to 5 s between polls suits large clusters.
        defaults["MS_RETRY_INTERVAL_LOWER"] = "0"
        defaults["MS_RETRY_INTERVAL_UPPER"] = "1"
        defaults["MS_WORKER_IP"] = LOOPBACK
    for name, default in defaults.items():
        variables[name] = os.environ.get(name, default)
    return variables
