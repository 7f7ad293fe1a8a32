"""The entry module. hyperpar imports it in every process, so it must not import the framework."""

from hyperpar.platform import Backend, Platform, hookimpl


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend(name="toy", modules=("toyframe",), create=_create)


def _create() -> Platform:
    from hyperpar_toy.platform import ToyPlatform

    return ToyPlatform()
