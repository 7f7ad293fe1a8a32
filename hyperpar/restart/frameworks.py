"""What restarts need to know about frameworks."""

import glob
import os


def peer_failure_patterns() -> list[str]:
    """Returns regular expressions for the errors that a rank sees when another rank has failed."""
    return [
        r"Dist(Network|Store|Backend)Error",
        r"\[.*gloo.*\]",
        r"\bGloo\b",
        r"NCCL.*(remote|abort|timeout)",
        r"[Cc]oordination service",
    ]


def import_time_variables() -> list[str]:
    """Returns wildcard patterns for the environment variables that a framework reads as it is imported."""
    return ["JAX_*", "XLA_*", "TF_*", "TPU_*", "LIBTPU_*", "TORCH*_*", "PYTORCH*_*", "MS_*", "GLOG_*", "ASCEND_*"]


def device_list_variables() -> list[str]:
    """Returns the environment variables that list the devices which a process may use."""
    return ["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"]


def count_accelerators(platform: str | None) -> int:
    """Counts the accelerators that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return len([device for device in visible.split(",") if device])
