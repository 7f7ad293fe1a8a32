"""hyperpar's PyTorch backend. Importing this module does not import torch."""

from hyperpar.platform import Backend, Platform, hookimpl


def _create() -> Platform:
    from hyperpar_torch.platform import TorchPlatform

    return TorchPlatform()


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend("torch", ("torch",), _create)
