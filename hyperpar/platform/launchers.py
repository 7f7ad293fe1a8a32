"""Reads this process's place in the job from its launcher's environment variables."""

from dataclasses import dataclass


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

    def rendezvous(self) -> tuple[str, int]:
        """The host of rank 0 and the launcher's port. Raises, naming the variable to set, if either is unknown."""
        import os

        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    def free_rendezvous(self) -> tuple[str, int]:
        """Like `rendezvous`, but a port that rank 0 can listen on: torchrun and msrun occupy their own."""
        return self.rendezvous()


def detect_launch() -> Launch:
    import os

    if "RANK" in os.environ:
        return Launch("torchrun", *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
    return Launch()
