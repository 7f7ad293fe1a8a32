"""The box form of each of transformers' conversion operations.

An operation leads from the files to the model, and a rule the other way. So each function here undoes its operation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from hyperpar.checkpoint.rules import Offset, Pad
from hyperpar.errors import InvalidValueError
from hyperpar.metadata import StoredTensor
from hyperpar_transformers import internals, steps
from hyperpar_transformers.pairings import INDEX, Pairing
from hyperpar_transformers.steps import Tensor


@dataclass(frozen=True)
class _Context:
    pairing: Pairing
    config: Any
    stored: Mapping[str, StoredTensor]
    """What the files hold, by stored key. It is empty for a save."""

    def stored_shape(self, stored_key: str) -> tuple[int, ...] | None:
        """For a list, that of one member."""
        tensor = self.stored.get(stored_key.replace(INDEX, "0"))
        return None if tensor is None else tensor.shape


class _NoBoxFormError(Exception):
    pass


def add_steps(pairing: Pairing, tensors: list[Tensor], config: Any, stored: Mapping[str, StoredTensor]) -> None:
    """Leads the tensors of a pairing's keys to its stored keys.

    Raises:
        InvalidValueError: If no rules can do what one of the operations does.
    """
    context = _Context(pairing, config, stored)
    for operation in reversed(pairing.operations):
        undo = _UNDOING.get(internals.builtin_name(operation) or "", _refuse)
        try:
            tensors = undo(operation, tensors, context)
        except _NoBoxFormError:
            raise InvalidValueError(
                f"transformers makes {pairing.keys[0]} of {', '.join(pairing.stored_keys)} with "
                f"{type(operation).__name__}, which no rule can express. Load such files with from_pretrained, and "
                'save and load the model without "auto", under the names that it has in memory'
            ) from None
    # After a split into a list, there are more tensors than keys, and they have their names already.
    if len(tensors) <= len(pairing.stored_keys):
        for tensor, stored_key in zip(tensors, pairing.stored_keys, strict=False):
            steps.renamed(tensor, stored_key)


def _refuse(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    raise _NoBoxFormError


def _require(condition: bool) -> None:
    if not condition:
        raise _NoBoxFormError


def _before_unstacking(stored_key: str) -> str:
    return stored_key.replace(f"{INDEX}.", "").replace(f".{INDEX}", "").replace(INDEX, "")


def _chunk(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    _require(getattr(operation, "num_shards_attribute", None) is None)
    return [steps.fused(tensors, _before_unstacking(context.pairing.stored_keys[0]), operation.dim)]


def _concatenate(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    stored_keys = context.pairing.stored_keys
    count_name = getattr(operation, "num_shards_attribute", None)
    if count_name is not None:
        count = getattr(context.config.get_text_config(), count_name)
        stored_keys = tuple(stored_keys[0].replace(INDEX, str(index)) for index in range(count))
    is_first = operation is context.pairing.operations[0]
    _require(len(tensors) == 1 and not (is_first and INDEX in stored_keys[0]))
    return _split(tensors[0], stored_keys, operation.dim, context)


def _split(tensor: Tensor, stored_keys: Sequence[str], dim: int, context: _Context) -> list[Tensor]:
    """The parts are as long as the files have them, or else as `torch.chunk` makes them."""
    length = tensor.shape[dim]
    dim_from_end = dim % len(tensor.shape) - len(tensor.shape)
    shapes = [context.stored_shape(stored_key) or () for stored_key in stored_keys]
    lengths = [shape[dim_from_end] for shape in shapes if len(shape) >= -dim_from_end]
    if len(lengths) < len(stored_keys) or sum(lengths) != length:
        longest = -(-length // len(stored_keys))
        lengths = [min(longest, length - longest * index) for index in range(len(stored_keys))]
    _require(min(lengths) > 0)
    return steps.split(tensor, [_before_unstacking(stored_key) for stored_key in stored_keys], lengths, dim)


def _merge_list(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    stored_keys = context.pairing.stored_keys
    _require(len(tensors) == len(stored_keys) and all(stored_key.count(INDEX) == 1 for stored_key in stored_keys))
    return [
        steps.unstacked(tensor, stored_key, operation.dim)
        for tensor, stored_key in zip(tensors, stored_keys, strict=True)
    ]


def _transpose(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    _require(len(tensors) == 1)
    is_stored_as_it_is = context.stored_shape(context.pairing.stored_keys[0]) in (None, tensors[0].shape)
    if getattr(operation, "check_dims", False) and is_stored_as_it_is:
        return tensors
    return [steps.swapped(tensors[0], operation.dim0, operation.dim1)]


def _interleave(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    _require(len(tensors) == 1)
    half = tensors[0].shape[operation.dim] // 2
    return [steps.shuffled(tensors[0], operation.dim, (half, 2) if operation.inverse else (2, half))]


def _permute_for_rope(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    config = getattr(context.config, getattr(operation, "subconfig_key", None) or "", context.config)
    heads = getattr(config, "num_attention_heads", 1)
    chosen = getattr(operation, "permute_layer_names", None)
    pairing = context.pairing
    keys = pairing.keys if len(tensors) > len(pairing.stored_keys) else pairing.stored_keys

    def permuted(tensor: Tensor, key: str) -> Tensor:
        is_chosen = chosen is None or any(name in key for name in chosen)
        if not is_chosen or len(tensor.shape) not in (1, 2):
            return tensor
        half = tensor.shape[0] // heads // 2
        return steps.shuffled(tensor, 0, (heads, half, 2) if getattr(operation, "inverse", False) else (heads, 2, half))

    return [permuted(tensor, key) for tensor, key in zip(tensors, keys, strict=False)]


def _fuse_and_permute(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    return _permute_for_rope(operation.permute_op, _concatenate(operation.concat_op, tensors, context), context)


def _unfuse_and_permute(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    return _chunk(operation.chunk_op, _permute_for_rope(operation.permute_op, tensors, context), context)


def _conv_to_linear(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    if context.stored_shape(context.pairing.stored_keys[0]) == tensors[0].shape:
        return tensors
    return [
        steps.reshaped(tensor, (tensor.shape[0], operation.in_channels, *operation.kernel_size)) for tensor in tensors
    ]


def _linear_to_conv(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    return [steps.reshaped(tensor, (tensor.shape[0], prod(tensor.shape[1:]))) for tensor in tensors]


def _divide_experts(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    """The files number the experts for text and then those for vision in one list, although their shapes differ."""
    stored_keys = context.pairing.stored_keys
    members = []
    first_index = 0
    for number, tensor in enumerate(tensors):
        own_keys = [f"{stored_key}_{number}" for stored_key in stored_keys] if number else stored_keys
        parts = _split(tensor, own_keys, operation.concat_dim, context) if len(own_keys) > 1 else [tensor]
        for part, own_key, stored_key in zip(parts, own_keys, stored_keys, strict=True):
            member = steps.unstacked(part, own_key, operation.stack_dim)
            if number:
                shifted = steps.changed(member, Offset, member.shape, by=first_index)
                # A longer marker tells this part of the list from the others.
                member = steps.renamed(shifted, stored_key.replace(INDEX, INDEX * (number + 1)))
            members.append(member)
        first_index += tensor.shape[operation.stack_dim]
    return members


def _unpad_vocabulary(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    _require(not operation.inverse and len(tensors) == 1)
    rows, *rest = tensors[0].shape
    stored_shape = context.stored_shape(context.pairing.stored_keys[0])
    stored_rows = stored_shape[0] if stored_shape else context.config.get_text_config().vocab_size
    if stored_rows <= rows:
        return tensors
    return [steps.changed(tensors[0], Pad, (stored_rows, *rest), size=rows, stored_size=stored_rows)]


def _merge_queries(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    """Each layer has four queries. The files keep the outer two in one tensor, and the inner two in another."""
    _require(not operation.inverse and len(tensors) == 1)
    outer_key, inner_key = context.pairing.stored_keys
    layers, _, width = tensors[0].shape
    first, inner, last = steps.split(tensors[0], [f"{outer_key}_first", inner_key, f"{outer_key}_last"], [1, 2, 1], 1)
    outer = steps.fused([first, last], outer_key, 1)
    return [steps.reshaped(tensor, (2 * layers, width)) for tensor in (outer, inner)]


def _dequantize_if_scaled(operation: Any, tensors: list[Tensor], context: _Context) -> list[Tensor]:
    has_scales = any(context.stored_shape(stored_key) is not None for stored_key in context.pairing.stored_keys[1:])
    _require(not has_scales)
    return tensors


_UNDOING: dict[str, Callable[[Any, list[Tensor], _Context], list[Tensor]]] = {
    "Chunk": _chunk,
    "Split": _chunk,
    "Concatenate": _concatenate,
    "MergeModulelist": _merge_list,
    "Transpose": _transpose,
    "Interleave": _interleave,
    "PermuteForRope": _permute_for_rope,
    "VisionFuseAndPermuteForRope": _fuse_and_permute,
    "VisionUnfuseAndPermuteForRope": _unfuse_and_permute,
    "Conv3dToLinear": _conv_to_linear,
    "LinearToConv3d": _linear_to_conv,
    "ErnieFuseAndSplitTextVisionExperts": _divide_experts,
    "Inkling2UnpadVocab": _unpad_vocabulary,
    "Inkling2LoopMergeMessageQueries": _merge_queries,
    "Inkling2LoopDequantizeExperts": _dequantize_if_scaled,
}
