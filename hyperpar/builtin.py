"""The plugin that declares hyperpar's own checkpoint formats and config parsers. It imports them on demand."""

from typing import Any

from hyperpar.platform import hookimpl


@hookimpl
def hyperpar_formats() -> list[Any]:
    from hyperpar.formats.builtin import FORMATS

    return FORMATS


@hookimpl
def hyperpar_parsers() -> list[Any]:
    from hyperpar.planner.parsers import BUILT_IN

    return BUILT_IN
