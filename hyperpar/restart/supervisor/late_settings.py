"""Notices a script that sets a framework's variables before importing it, which is too late for a forked worker."""

import builtins
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from hyperpar.platform import Backend, lifecycle

_READ_ON_IMPORT = re.compile(r"(JAX|XLA|TF|TPU|LIBTPU|(PY)?TORCH[A-Z]*|MS|GLOG|ASCEND|OMP|MKL)_")


def watch(preloaded: Collection[Backend], on_change: Callable[[list[str]], object]) -> None:
    """Calls `on_change` with the variables that have changed by the time that a cold start would import a framework."""
    before, original, process = dict(os.environ), builtins.__import__, os.getpid()
    modules, names = {backend.modules[0] for backend in preloaded}, {backend.name for backend in preloaded}

    def check() -> None:
        modules.clear()
        names.clear()
        if builtins.__import__ is on_import:
            builtins.__import__ = original
        changed = {key for key, _ in before.items() ^ dict(os.environ).items() if _READ_ON_IMPORT.match(key)}
        if changed and os.getpid() == process:
            on_change(sorted(changed))

    def on_import(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] in modules:
            check()
        return original(name, *arguments, **options)

    if preloaded:
        builtins.__import__ = on_import
        lifecycle.platform_listeners.append(lambda name: check() if name in names else None)
