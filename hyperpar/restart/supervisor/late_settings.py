"""Notices a script that sets a framework's variables before importing it, which is too late for a forked worker."""

import builtins
import os
from collections.abc import Callable, Collection
from typing import Any

_READ_ON_IMPORT = (
    "JAX_",
    "XLA_",
    "TF_",
    "TPU_",
    "LIBTPU",
    "TORCH",
    "PYTORCH_",
    "MS_",
    "GLOG_",
    "ASCEND_",
    "OMP_",
    "MKL_",
)


def watch(frameworks: Collection[str], on_change: Callable[[list[str]], object]) -> None:
    """Calls `on_change` with the variables that have changed by the first import of one of `frameworks`."""
    before, original, process = dict(os.environ), builtins.__import__, os.getpid()
    pending = set(frameworks)

    def watching(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] in pending and os.getpid() == process:
            pending.clear()
            if builtins.__import__ is watching:
                builtins.__import__ = original
            changed = {key for key, _ in before.items() ^ dict(os.environ).items() if key.startswith(_READ_ON_IMPORT)}
            if changed:
                on_change(sorted(changed))
        return original(name, *arguments, **options)

    if pending:
        builtins.__import__ = watching
