"""Everything we use that PyTorch keeps private. A test exercises each name against the installed release."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import nn

ShardOrder = tuple[tuple[int, tuple[int, ...]], ...]
"""(tensor dim, the mesh axes that split it with the major one first) pairs."""

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
)


def _is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: if the class's module has not been imported, there are no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The shard itself. `to_local` costs an autograd call."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def sharding_of(dtensor: Any) -> tuple[Any, tuple[Any, ...], ShardOrder | None]:
    """The mesh, the placements, and the shard order unless the split factors of strided placements imply it."""
    spec = dtensor._spec
    return spec.mesh, spec.placements, getattr(spec, "shard_order", None)


def split_factor(placement: Any) -> int | None:
    """Into how many parts a sharding placement cuts a dim before it shards each; None if it does not shard."""
    if _is_instance(placement, "torch.distributed.tensor.placement_types", "_StridedShard"):
        return int(placement.split_factor)
    return 1 if type(placement) is sys.modules["torch.distributed.tensor"].Shard else None


def is_repeatable_partial(placement: Any) -> bool:
    """Not so for the output of a sharded embedding: reducing that uses up its mask."""
    return type(placement).__name__ in ("Partial", "_NormPartial")


def awaited(tensor: Any) -> torch.Tensor:
    """The result, if `tensor` stands for a collective that may still be running."""
    pending = _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    result: torch.Tensor = tensor.wait() if pending else tensor
    return result


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class, rather than its memory, decides what its values are."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_id(tensor: torch.Tensor) -> int:
    """Tells storages apart even if they hold no memory."""
    return int(tensor.untyped_storage()._cdata)


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which `module` keeps the real module, if it is one of PyTorch's wrappers."""
    return next((child for source, name, child in _WRAPPERS if _is_instance(module, source, name)), None)


def is_fsdp2(module: nn.Module) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp1(module: nn.Module) -> bool:
    """The wrapper, or a module taken out of it."""
    inside = any(map(is_fsdp1_parameter, module._parameters.values()))
    return inside or _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_fsdp1_parameter(tensor: torch.Tensor | None) -> bool:
    return hasattr(tensor, "_is_flat_param") or getattr(tensor, "_fsdp_flattened", False)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, lists a shared child under each of its names."""
    return module._modules


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor | None]:
    yield from module._parameters.values()
    yield from module._buffers.values()


def has_custom_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` would run code for this module that is not PyTorch's own."""
    steps = [type(module).load_state_dict, type(module)._load_from_state_dict]
    steps += [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return any(not str(getattr(step, "__module__", "")).startswith("torch.") for step in steps)


def is_zero_redundancy(optimizer: object) -> bool:
    return _is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def has_custom_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether code that is not PyTorch's own has a say in what the optimizer saves or loads."""
    kind, base = type(optimizer), torch.optim.Optimizer
    return bool(
        (kind.state_dict, kind.load_state_dict) != (base.state_dict, base.load_state_dict)
        or optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def abort_process_groups() -> None:
    """An orderly shutdown of NCCL would wait for ranks that are stuck."""
    if torch.cuda.is_initialized() and "nccl" in str(torch.distributed.get_backend()):  # type: ignore[no-untyped-call]
        torch.distributed.distributed_c10d._abort_process_group()
    else:
        torch.distributed.destroy_process_group()


def forget_meshes() -> None:
    """DTensor's caches hold meshes, and those hold their process groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()  # type: ignore[no-untyped-call]
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()


def import_slow_modules() -> None:
    """Building the first optimizer imports `_dynamo`, which takes seconds."""
    for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"):
        import_module(name)


def fork_would_lose_cuda() -> bool:
    """Even counting devices can cause that, and only a forked process is told."""
    if torch.version.cuda is None and torch.version.hip is None:
        return False
    if (child := os.fork()) == 0:
        os._exit(int(torch.cuda._is_in_bad_fork()))
    return os.waitpid(child, 0)[1] != 0
