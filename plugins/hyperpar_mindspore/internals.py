"""Every use of MindSpore's private or undocumented attributes. test_internals.py guards each one."""

from collections.abc import Mapping
from typing import Any

from mindspore import Parameter
from mindspore.common import api
from mindspore.communication import GlobalComm


def communication_was_initialised() -> bool:
    """Stays true after the communication has been destroyed."""
    return bool(GlobalComm.INITED)


def wait_for_queued_operations() -> None:
    """The public `runtime.synchronize` does not support CPU."""
    api._pynative_executor.sync()


def forget_compiled_graphs() -> None:
    """A compiled graph keeps a parameter's old memory and a buffer's old values. This makes it compile again.

    The public `ms_memory_recycle` also tears down the runtime's resources, and can crash doing so.
    """
    wait_for_queued_operations()
    for phases in (api.ms_compile_cache, *api.cells_compile_cache.values()):
        phases.clear()


def own_parameters(cell: Any) -> Mapping[str, Any]:
    """The public iterators drop tied aliases, and `state_dict` runs hooks that may return copies."""
    return {name: item for name, item in cell._params.items() if item is not None}


def own_parameter_tuples(cell: Any) -> Mapping[str, Any]:
    """Such as an optimizer's moments, which `_params` lists one by one under made-up names."""
    attributes = {**vars(cell), **cell._params_list}
    return {
        name: items
        for name, items in attributes.items()
        if isinstance(items, list | tuple) and items and all(isinstance(item, Parameter) for item in items)
    }


def own_persistent_buffers(cell: Any) -> Mapping[str, Any]:
    buffers = (cell._buffers or {}).items()
    return {name: item for name, item in buffers if item is not None and name not in cell._non_persistent_buffers_set}


def own_cells(cell: Any) -> Mapping[str, Any]:
    return {name: item for name, item in cell._cells.items() if item is not None}


def declared_shape(parameter: Any) -> tuple[int, ...]:
    """The shape that the parameter was created with, before auto-parallel sliced it."""
    return tuple(parameter.param_info.parameter_shape)


def is_copy_from_another_stage(parameter: Any) -> bool:
    return bool(parameter.param_info.is_pipeline_shared_param)


def storage_format(parameter: Any) -> str:
    return str(parameter.param_info.storage_format)


def drop_initializer(tensor: Any) -> None:
    """Keeps a lazy initializer from overwriting loaded values later."""
    tensor.init = None
    if hasattr(tensor, "init_mode"):
        tensor.init_mode = None
