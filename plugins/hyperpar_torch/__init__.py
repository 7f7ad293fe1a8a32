"""hyperpar's PyTorch backend. Importing this module does not import torch."""

import os

from hyperpar.platform import Backend, Launch, Platform, hookimpl

# DistributedDataParallel, torch.compile, activation checkpointing and FSDP each keep the model in such an attribute.
_WRAPPER_PARTS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def _unwrap_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def _variables(launch: Launch) -> dict[str, str]:
    interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if launch.host == "127.0.0.1" else ()
    return {"TORCHELASTIC_USE_AGENT_STORE": "True"} | {name: os.environ.get(name, "lo") for name in interfaces}


def _create() -> Platform:
    from hyperpar_torch.platform import TorchPlatform

    return TorchPlatform()


@hookimpl
def hyperpar_backend() -> Backend:
    return Backend(
        "torch",
        ("torch",),
        _create,
        ("hyperpar_torch.preload",),
        "hyperpar_torch.service",
        _variables,
        unwrap_name=_unwrap_name,
    )
