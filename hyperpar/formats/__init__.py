"""Other tools' checkpoints, as sources and sinks. A plugin adds a format with the names in `hyperpar.formats.api`."""

from typing import Any

from hyperpar.platform import hookimpl


@hookimpl
def hyperpar_formats() -> list[Any]:
    from hyperpar.formats.builtin import FORMATS

    return FORMATS
