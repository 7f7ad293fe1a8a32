"""torchrun, and anything else that sets its variables, such as `hyperpar run`."""

import os
from dataclasses import replace

from hyperpar.launchers.defaults import find_local_rank, find_spare_port
from hyperpar.launchers.environment import Environment
from hyperpar.launchers.launch import Launch, Launcher

_LOCAL_RANK_BY_RANK_VARIABLE = {
    "SLURM_PROCID": "SLURM_LOCALID",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def _detect(environment: Environment) -> Launch | None:
    if not environment.find("RANK"):
        return None

    world_size = environment.require("WORLD_SIZE", because="RANK", low=1)
    launch = Launch(
        rank=environment.require("RANK", because="WORLD_SIZE", below=world_size),
        world_size=world_size,
        local_world_size=environment.number("LOCAL_WORLD_SIZE", low=1, below=world_size + 1),
        host=environment.host(),
        port=environment.port(),
    )
    local_rank = find_local_rank(environment, _local_rank_variables(environment, launch), launch)
    spare_port = find_spare_port(environment, launch.port) if _agent_listens(environment) else None
    return replace(launch, local_rank=local_rank, spare_port=spare_port)


def _local_rank_variables(environment: Environment, launch: Launch) -> list[str]:
    """If a wrapper script copied `RANK` from another launcher, that launcher's local rank is right too."""
    variables = ["LOCAL_RANK"]
    for rank_variable, local_rank_variable in _LOCAL_RANK_BY_RANK_VARIABLE.items():
        was_copied = launch.world_size > 1 and environment.text(rank_variable) == str(launch.rank)
        if was_copied:
            variables.append(local_rank_variable)
    return variables


def _agent_listens(environment: Environment) -> bool:
    """Says whether torchrun's agent, and not rank 0, listens on `MASTER_PORT`."""
    uses_agent_store = environment.text("TORCHELASTIC_USE_AGENT_STORE")
    if uses_agent_store is not None:
        return uses_agent_store.lower() in ("true", "1")
    return environment.find("TORCHELASTIC_RUN_ID") is not None


def export_sizes(launch: Launch) -> None:
    """Writes the job's sizes into this process's variables, if they are torchrun's."""
    if launch.launcher != TORCHRUN.name:
        return
    os.environ["WORLD_SIZE"] = str(launch.world_size)
    if launch.local_world_size:
        os.environ["LOCAL_WORLD_SIZE"] = str(launch.local_world_size)


TORCHRUN = Launcher("torchrun", _detect)
