"""Reads this process's place in the job from its launcher's environment variables."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hyperpar.errors import PlatformError
from hyperpar.platform import slurm

_LOOPBACK = "127.0.0.1"
_DERIVED_PORTS = range(20000, 29000)  # below the ephemeral ports and torchrun's defaults
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, interactive and external steps from here
_STEP_IDS = ("SLURM_STEP_ID", "SLURM_STEPID")
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_JOBID")
_TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS")
_RUN_ALONE = "or set RANK=0 and WORLD_SIZE=1 to run alone"


@dataclass(frozen=True)
class Launch:
    launcher: str = "none"
    """`torchrun` (or anything that sets its variables), `slurm`, `openmpi`, `msrun` or `none`."""
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int | None = None
    is_scheduler: bool = False
    """msrun runs the script once more, as MindSpore's scheduler. That process is no rank."""
    attempt: int = 0
    """How many times the launcher has restarted the job."""
    host: str | None = None
    port: int | None = None
    spare_port: int | None = None
    """Set if the launcher itself listens on `port`."""

    def rendezvous(self) -> tuple[str, int]:
        """The host of rank 0 and the launcher's port. Raises, naming the variable to set, if either is unknown."""
        if self.host is None or self.port is None:
            names = ("MS_SCHED_HOST", "MS_SCHED_PORT") if self.launcher == "msrun" else ("MASTER_ADDR", "MASTER_PORT")
            missing = [name for name, value in zip(names, (self.host, self.port), strict=True) if value is None]
            raise PlatformError(
                f"rank {self.rank} of {self.world_size} (launcher: {self.launcher}) cannot find rank 0; "
                f"set {' and '.join(missing)}, the same on every rank"
            )
        return self.host, self.port

    def free_rendezvous(self) -> tuple[str, int]:
        """Like `rendezvous`, but a port that rank 0 can listen on: torchrun and msrun occupy their own."""
        host, port = self.rendezvous()
        return host, self.spare_port or port


class _Variables:
    """An empty variable counts as unset. Of several names, the first that is set counts."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def find(self, *names: str) -> str | None:
        return next((name for name in names if self._environ.get(name, "").strip()), None)

    def text(self, *names: str) -> str | None:
        name = self.find(*names)
        return self._environ[name].strip() if name else None

    def number(self, *names: str, low: int = 0, below: int | None = None) -> int | None:
        text = self.text(*names)
        if text is None:
            return None
        if not re.fullmatch("[0-9]{1,18}", text) or int(text) < low or (below is not None and int(text) >= below):
            expected = f"{low} or more" if below is None else f"from {low} to {below - 1}"
            raise PlatformError(f"{self.find(*names)} must be an integer, {expected}; found {text!r}")
        return int(text)

    def require(self, *names: str, because: str, low: int = 0, below: int | None = None) -> int:
        value = self.number(*names, low=low, below=below)
        if value is None:
            raise PlatformError(f"{because} is set but {' or '.join(names)} is not; set it too, {_RUN_ALONE}")
        return value

    def host(self, name: str = "MASTER_ADDR") -> str | None:
        host = self.text(name)
        return _LOOPBACK if host == "localhost" else host

    def port(self, name: str = "MASTER_PORT") -> int | None:
        return self.number(name, low=1, below=65536)


def detect_launch(environ: Mapping[str, str] | None = None) -> Launch:
    """Tries torchrun's variables, Slurm's, Open MPI's, then msrun's. Incomplete or invalid ones are an error."""
    env = _Variables(os.environ if environ is None else environ)
    launch = _torchrun(env) if env.find("RANK") else _other_launcher(env)
    attempt = env.number("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return replace(launch, attempt=attempt) if attempt else launch


def _other_launcher(env: _Variables) -> Launch:
    if not _in_slurm_step(env):
        launch = _openmpi(env) or _msrun(env) or _alone(env)
    elif _one_task_per_node(env):  # this is how srun starts another launcher, whose ranks all inherit one task's
        launch = _openmpi(env) or _msrun(env) or _slurm(env)
    else:
        launch = _slurm(env)
    # Batch scripts often export WORLD_SIZE and leave the rank to the launcher.
    if env.number("WORLD_SIZE", low=1) not in (None, launch.world_size):
        raise PlatformError(
            f"WORLD_SIZE is {env.text('WORLD_SIZE')} but RANK is not set, and other variables give a world of "
            f"{launch.world_size} (launcher: {launch.launcher}); set RANK, or unset WORLD_SIZE"
        )
    return launch


def _alone(env: _Variables) -> Launch:
    if (tasks := env.number(*_TASK_COUNTS, low=1) or 1) > 1:
        raise PlatformError(
            f"{env.find(*_TASK_COUNTS)} is {tasks}, but srun did not start this process (SLURM_PROCID or SLURM_STEP_ID "
            f"names no task), so the other ranks would never come; start it with srun, {_RUN_ALONE}"
        )
    if env.text("LOCAL_RANK") not in (None, "-1") and not env.find("WORLD_SIZE"):  # -1 means "not distributed"
        raise PlatformError(f"LOCAL_RANK is set but RANK and WORLD_SIZE are not; set them too, {_RUN_ALONE}")
    return Launch()


def _torchrun(env: _Variables) -> Launch:
    size = env.require("WORLD_SIZE", because="RANK", low=1)
    rank = env.require("RANK", because="WORLD_SIZE", below=size)
    local_size = env.number("LOCAL_WORLD_SIZE", low=1, below=size + 1)
    host, port = env.host(), env.port()
    names = ["LOCAL_RANK"]
    for theirs, local in ("SLURM_PROCID", "SLURM_LOCALID"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if size > 1 and env.text(theirs) == str(rank):  # a wrapper script copied RANK from this launcher
            names.append(local)
    local_rank = _local_rank(env, names, rank, size, local_size, host)
    agent_store = env.text("TORCHELASTIC_USE_AGENT_STORE")
    occupied = agent_store.lower() in ("true", "1") if agent_store else env.find("TORCHELASTIC_RUN_ID")
    spare_port = _spare_port(env, port) if occupied else None
    return Launch("torchrun", rank, size, local_rank, local_size, host=host, port=port, spare_port=spare_port)


def _in_slurm_step(env: _Variables) -> bool:
    """An sbatch script's own shell also has SLURM_PROCID=0 and the job's task count, but no step."""
    if (step := env.number(*_STEP_IDS)) is not None:
        return step < _FIRST_SPECIAL_STEP
    if not env.find("SLURM_PROCID"):
        return False
    from_srun = env.find("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS", "SLURM_LAUNCH_NODE_IPADDR")
    return bool(from_srun) or env.text("SLURM_PROCID") != "0" or not env.find(*_JOB_IDS)


def _one_task_per_node(env: _Variables) -> bool:
    return env.text("SLURM_STEP_NUM_TASKS", *_TASK_COUNTS) in ("1", env.text("SLURM_STEP_NUM_NODES") or "1")


def _slurm(env: _Variables) -> Launch:
    because = env.find("SLURM_PROCID", *_STEP_IDS) or ""
    size = env.number("SLURM_STEP_NUM_TASKS", low=1) or env.require(*_TASK_COUNTS, because=because, low=1)
    rank = env.require("SLURM_PROCID", because=because, below=size)
    counts, node = env.text("SLURM_STEP_TASKS_PER_NODE"), env.number("SLURM_NODEID")
    local_size = slurm.tasks_on_node("SLURM_STEP_TASKS_PER_NODE", counts, node) if counts and node is not None else None
    host = env.host() or (_LOOPBACK if size in (1, local_size) else None)
    if host is None and (nodes := env.text("SLURM_STEP_NODELIST")):
        first = slurm.first_host("SLURM_STEP_NODELIST", nodes)
        host = _LOOPBACK if first == "localhost" else first
    job = env.text(*_JOB_IDS)
    port = env.port() or (_derived_port(f"{job}.{env.text(*_STEP_IDS)}") if job else None)
    local_rank = _local_rank(env, ["SLURM_LOCALID"], rank, size, local_size, host)
    return Launch("slurm", rank, size, local_rank, local_size, host=host, port=port)


def _openmpi(env: _Variables) -> Launch | None:
    because = env.find("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    if because is None:
        return None
    size = env.require("OMPI_COMM_WORLD_SIZE", because=because, low=1)
    rank = env.require("OMPI_COMM_WORLD_RANK", because=because, below=size)
    local_size = env.number("OMPI_COMM_WORLD_LOCAL_SIZE", low=1, below=size + 1)
    host = env.host() or (_LOOPBACK if size in (1, local_size) else None)
    job = env.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_ess_jobid")
    port = env.port() or (_derived_port(job) if job else None)
    local_rank = _local_rank(env, ["OMPI_COMM_WORLD_LOCAL_RANK"], rank, size, local_size, host)
    return Launch("openmpi", rank, size, local_rank, local_size, host=host, port=port)


def _msrun(env: _Variables) -> Launch | None:
    because = env.find("MS_ROLE", "MS_WORKER_NUM", "MS_NODE_ID")
    if because is None:
        return None
    size = env.require("MS_WORKER_NUM", because=because, low=1)
    host, port, role = env.host("MS_SCHED_HOST"), env.port("MS_SCHED_PORT"), env.text("MS_ROLE")
    job = Launch("msrun", 0, size, host=host, port=port, spare_port=_spare_port(env, port))
    if role == "MS_SCHED":
        return replace(job, is_scheduler=True)
    dry_run = env.find("MS_SIMULATION_LEVEL")
    if role != "MS_WORKER" and not dry_run:
        raise PlatformError(f"MS_ROLE must be MS_WORKER or MS_SCHED; found {role!r}")
    # RANK_ID is no substitute for MS_NODE_ID: without --node_rank, the workers inherit the scheduler's 0.
    rank = env.number("RANK_ID" if dry_run else "MS_NODE_ID", below=size)
    if rank is None:
        raise PlatformError(f"{because} is set but MS_NODE_ID is not; set it to the rank, or pass msrun --node_rank")
    local_size = size if host == _LOOPBACK else None
    # On one machine DEVICE_ID adds nothing, and a user may have set it to choose a card.
    local_rank = rank if local_size else _local_rank(env, ["DEVICE_ID"], rank, size, None, host)
    return replace(job, rank=rank, local_rank=local_rank, local_world_size=local_size)


def _local_rank(
    env: _Variables, names: list[str], rank: int, size: int, local_size: int | None, host: str | None
) -> int:
    stated = env.number(*names, below=local_size or size)
    if stated is not None:
        return stated
    if local_size == 1:
        return 0
    if size in (1, local_size) or host in (None, _LOOPBACK):  # with no host, the ranks cannot meet in any case
        return rank
    raise PlatformError(f"{names[0]} is not set; set it to the index of rank {rank} among the ranks on its machine")


def _derived_port(job: str) -> int:
    return _DERIVED_PORTS[zlib.crc32(job.encode(errors="replace")) % len(_DERIVED_PORTS)]


def _spare_port(env: _Variables, occupied: int | None) -> int:
    chosen = env.port("HYPERPAR_PORT")
    if chosen is None:
        derived = _derived_port(str(occupied))
        return derived + 1 if derived == occupied else derived
    if chosen == occupied:
        raise PlatformError(f"HYPERPAR_PORT is {chosen}, where the launcher already listens; choose another port")
    return chosen
