"""Describes a live model of any framework, from its parameters' names and shapes."""

import re
from collections import Counter
from math import prod
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Attention, Block, Model, Module, Weight
from hyperpar.platform import get_platform

_LAYER = re.compile(r"(.*?)[._]?(?<![^._])(\d+)\.(.*)")
_TABLE = re.compile(r"emb|wte|wpe|token|position", re.IGNORECASE)
_ATTENTION = re.compile(r"att(n|ention)|qkv|query|q_proj", re.IGNORECASE)
_EXPERT = re.compile(r"(.*experts?)[._](?:(\d+)\.)?(.*)", re.IGNORECASE)
_USUAL_HEAD_SIZE = 64

Shapes = dict[str, tuple[int, ...]]


def describe_model(model: Any, *, heads: int | None = None, top_k: int | None = None) -> Model:
    """The count of parameters is exact. Costs assume that each matrix but an expert's is applied to every token.

    Args:
        heads: The number of attention heads, which shapes do not tell; by default, one for every 64 of the width.
        top_k: How many experts each token goes to; by default, what a transformers model's `config` says.
    """
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", config)
    top_k = top_k or getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    platform, stacks, rest = get_platform(model), dict[str, dict[int, Shapes]](), Shapes()
    for name, tensor in platform.named_parameters(model):
        view = platform.view_tensor(tensor)
        shape = tuple(tensor.shape if view is None else view.shape)
        if match := _LAYER.fullmatch(name):
            stacks.setdefault(match[1] or "layers", {}).setdefault(int(match[2]), {})[match[3]] = shape
        else:
            rest[name] = shape
    if not stacks and not rest:
        raise InvalidValueError(f"this {type(model).__name__} has no parameters to describe")
    if not stacks:
        stacks, rest = {"model": {0: rest}}, {}
    main = max(stacks, key=lambda name: sum(prod(shape) for layer in stacks[name].values() for shape in layer.values()))
    modules = [
        Module(name, tuple(_layer(shapes, heads, top_k) for _, shapes in sorted(layers.items())), "encoder")
        for name, layers in stacks.items()
        if name != main
    ]
    layers = tuple(_layer(shapes, heads, top_k) for _, shapes in sorted(stacks[main].items()))
    return Model((*modules, Module(main, layers, "main", *_ends(rest, layers[0].hidden_size))))


def _weight(shape: tuple[int, ...], uses: float = 1) -> Weight:
    if len(shape) < 2:
        return Weight(prod(shape))
    return Weight(max(shape), prod(shape) // max(1, max(shape)), 0, uses)


def _layer_weights(shapes: Shapes, top_k: int | None) -> tuple[Weight, ...]:
    """Experts' weights are either numbered, or stacked along a first dim."""
    dense, routed = [], Counter[tuple[str, str, tuple[int, ...]]]()
    for name, shape in shapes.items():
        match = None if "shared" in name.lower() else _EXPERT.fullmatch(name)
        if match and match[2]:
            routed[match[1], match[3], shape] += 1
        elif match and (len(shape) == 3 or (len(shape) == 2 and "bias" in name)):
            routed[match[1], match[3], shape[1:]] += shape[0]
        else:
            dense.append(_weight(shape))
    if routed and not top_k:
        raise InvalidValueError("this model has experts; pass top_k, the number that each token goes to")
    return (*dense, *(_weight(key[2], top_k or 0)._replace(experts=count) for key, count in routed.items()))


def _layer(shapes: Shapes, heads: int | None, top_k: int | None) -> Block:
    weights = _layer_weights(shapes, top_k)
    matrices = [weight for weight in weights if weight.uses]
    hidden = max((weight.inputs for weight in matrices), default=1)
    count = heads or max(1, hidden // _USUAL_HEAD_SIZE)
    attention = (Attention(count, count, hidden // count, hidden // count),) * any(map(_ATTENTION.search, shapes))
    return Block(weights, hidden, attention, 4 * hidden, sum(weight.uses * weight.outputs for weight in matrices), 0, 2)


def _ends(shapes: Shapes, hidden: int) -> tuple[tuple[Block], tuple[Block]]:
    tables = [_weight(shape, 0) for name, shape in shapes.items() if _TABLE.search(name)]
    others = [_weight(shape) for name, shape in shapes.items() if not _TABLE.search(name)]
    if tables and not any(weight.uses for weight in others):
        others.append(max(tables)._replace(uses=1, is_tied=True))
    logits = max((weight.outputs for weight in others if weight.uses), default=0)
    return (Block(tuple(tables), hidden),), (Block(tuple(others), hidden, (), 2 * hidden, 0, logits),)
