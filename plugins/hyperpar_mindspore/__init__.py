"""hyperpar's MindSpore backend. Importing this module does not import MindSpore."""

from hyperpar.platform import Backend, Platform, hookimpl


def _create() -> Platform:
    from hyperpar_mindspore.platform import MindSporePlatform

    return MindSporePlatform()


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend("mindspore", ("mindspore",), _create)
