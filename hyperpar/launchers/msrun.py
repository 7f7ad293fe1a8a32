"""MindSpore's msrun."""

from dataclasses import replace

from hyperpar.errors import PlatformError
from hyperpar.launchers.defaults import find_local_rank, find_spare_port
from hyperpar.launchers.environment import LOOPBACK, Environment
from hyperpar.launchers.launch import Launch, Launcher


def _detect(environment: Environment) -> Launch | None:
    sign = environment.find("MS_ROLE", "MS_WORKER_NUM", "MS_NODE_ID")
    if sign is None:
        return None

    world_size = environment.require("MS_WORKER_NUM", because=sign, low=1)
    port = environment.port("MS_SCHED_PORT")
    launch = Launch(
        world_size=world_size,
        host=environment.host("MS_SCHED_HOST"),
        port=port,
        spare_port=find_spare_port(environment, port),
        address_variables=("MS_SCHED_HOST", "MS_SCHED_PORT"),
    )
    if environment.text("MS_ROLE") == "MS_SCHED":
        return replace(launch, is_scheduler=True)

    launch = replace(launch, rank=_worker_rank(environment, world_size, sign))
    if launch.host == LOOPBACK:
        # On one node DEVICE_ID adds nothing, and a user may have set it to choose a card.
        return replace(launch, local_rank=launch.rank, local_world_size=world_size)
    return replace(launch, local_rank=find_local_rank(environment, ["DEVICE_ID"], launch))


def _worker_rank(environment: Environment, world_size: int, sign: str) -> int:
    role = environment.text("MS_ROLE")
    is_dry_run = environment.find("MS_SIMULATION_LEVEL") is not None
    if role != "MS_WORKER" and not is_dry_run:
        raise PlatformError(f"MS_ROLE must be MS_WORKER or MS_SCHED; found {role!r}")

    # In a real run RANK_ID is no substitute for MS_NODE_ID: without --node_rank, the workers inherit the scheduler's 0.
    rank_variable = "RANK_ID" if is_dry_run else "MS_NODE_ID"
    rank = environment.number(rank_variable, below=world_size)
    if rank is None:
        raise PlatformError(f"{sign} is set but MS_NODE_ID is not; set it to the rank, or pass msrun --node_rank")
    return rank


MSRUN = Launcher("msrun", _detect)
