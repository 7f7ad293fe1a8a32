"""Builds blocks from a transformer's sizes."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from hyperpar.planner.model import Attention, Block, Module, Weight


class Latent(NamedTuple):
    kv_rank: int
    q_rank: int
    """0 for a plain query projection."""
    rope_size: int
    value_size: int


class Experts(NamedTuple):
    total: int
    top_k: int
    ffn_size: int
    shared_ffn_size: int = 0
    router_bias: bool = False


@dataclass(frozen=True)
class Layer:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    """With latent attention, the part without rotary encoding."""
    ffn_size: int
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norms: int = 2
    norm_bias: bool = False
    qk_norm: bool = False
    causal: bool = True
    window: int | None = None
    own_kv: tuple[bool, bool] = (True, True)
    """Whether it projects keys, and values, rather than reusing others."""
    cross_attention: tuple[int, int] | None = None
    """The context's length and width."""
    latent: Latent | None = None
    experts: Experts | None = None
    """They take the place of the dense MLP."""
    extra: tuple[Weight, ...] = ()


def linear(inputs: int, outputs: int, split: int | None = None, bias: bool = False, uses: float = 1) -> list[Weight]:
    return [Weight(outputs, inputs, split, uses), *([Weight(outputs, 1, 0 if split == 0 else None)] if bias else [])]


def norm(size: int, bias: bool = False) -> list[Weight]:
    return [Weight(size)] * (1 + bias)


@lru_cache(maxsize=256)
def block_of(layer: Layer) -> Block:
    hidden, experts = layer.hidden_size, layer.experts
    weights, attention, residual, split = _latent(layer, layer.latent) if layer.latent else _attention(layer)
    attentions, norms = [attention], layer.norms
    if layer.cross_attention is not None:
        length, width = layer.cross_attention
        inner = layer.heads * layer.head_size
        weights += linear(hidden, inner, 0, layer.qkv_bias) + linear(inner, hidden, 1, layer.out_bias)
        weights += 2 * linear(width, inner, 0, layer.qkv_bias, uses=0)  # the context is short beside the sequence
        attentions.append(attention._replace(causal=False, context=length))
        residual, split = residual + 2 * hidden, split + 2 * inner
    dense_size = experts.shared_ffn_size if experts else layer.ffn_size
    weights += _mlp(layer, dense_size) if dense_size else []
    split += (2 + layer.gated) * dense_size
    if experts is not None:
        weights += linear(hidden, experts.total, bias=experts.router_bias)
        routed = _mlp(layer, experts.ffn_size)
        weights += [weight._replace(experts=experts.total, uses=weight.uses * experts.top_k) for weight in routed]
        split += experts.top_k * ((2 + layer.gated) * experts.ffn_size + 2 * hidden)
    weights += norms * norm(hidden, layer.norm_bias)
    reductions = len(attentions) + bool(dense_size)
    return Block(
        (*weights, *layer.extra),
        hidden,
        tuple(attentions),
        residual + (2 + max(2, norms)) * hidden,
        split,
        0,
        reductions,
    )


def _attention(layer: Layer) -> tuple[list[Weight], Attention, float, float]:
    query, key = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
    weights = linear(layer.hidden_size, query, 0, layer.qkv_bias) + linear(query, layer.hidden_size, 1, layer.out_bias)
    weights += sum(layer.own_kv) * linear(layer.hidden_size, key, 0, layer.qkv_bias)
    weights += layer.qk_norm * (1 + layer.own_kv[0]) * norm(layer.head_size)
    attention = Attention(layer.heads, layer.kv_heads, layer.head_size, layer.head_size, layer.causal, layer.window)
    return weights, attention, 0, 2 * (query + key) + layer.qk_norm * (query + key)


def _latent(layer: Layer, latent: Latent) -> tuple[list[Weight], Attention, float, float]:
    hidden, heads, key_size = layer.hidden_size, layer.heads, layer.head_size + latent.rope_size
    weights = linear(latent.q_rank or hidden, heads * key_size, 0)
    if latent.q_rank:
        weights += linear(hidden, latent.q_rank, bias=layer.qkv_bias) + norm(latent.q_rank)
    weights += linear(hidden, latent.kv_rank + latent.rope_size, bias=layer.qkv_bias) + norm(latent.kv_rank)
    weights += linear(latent.kv_rank, heads * (layer.head_size + latent.value_size), 0)
    weights += linear(heads * latent.value_size, hidden, 1, layer.out_bias)
    attention = Attention(heads, heads, key_size, latent.value_size)
    return weights, attention, 2 * (latent.q_rank + latent.kv_rank), 2 * heads * (key_size + latent.value_size)


def _mlp(layer: Layer, size: int) -> list[Weight]:
    up = linear(layer.hidden_size, size, 0, layer.mlp_bias)
    return (1 + layer.gated) * up + linear(size, layer.hidden_size, 1, layer.mlp_bias)


def language_model(
    name: str,
    layers: list[Layer],
    vocab_size: int,
    *,
    tied: bool,
    positions: int = 0,
    predicted_tokens: int = 0,
    extra: tuple[Weight, ...] = (),
) -> Module:
    """`positions` is the length of a learned table. Each of `predicted_tokens` adds a layer and uses the head again."""
    last, hidden = layers[-1], layers[-1].hidden_size
    tables = [Weight(vocab_size, hidden, 0), *([Weight(positions, hidden)] if positions else []), *extra]
    output = Weight(vocab_size, hidden, 0, 1 + predicted_tokens, is_tied=tied)
    logits = vocab_size * (1 + predicted_tokens)
    head = Block((*norm(hidden, last.norm_bias), output), hidden, (), 2 * hidden, 0, logits, 0.5)
    joining = (*linear(2 * hidden, hidden, 0), *3 * norm(hidden))
    predictors = [block_of(replace(last, extra=(*last.extra, *joining)))] * predicted_tokens
    embedding = Block(tuple(tables), hidden, reductions=0.5)
    return Module(name, tuple(map(block_of, layers)), before=(embedding,), after=(*predictors, head))


def plain_block(weights: list[Weight], hidden_size: int) -> Block:
    """Matrices applied one after another, as in a projector."""
    return Block(
        tuple(weights), hidden_size, residual_activations=sum(weight.uses * weight.inputs for weight in weights)
    )
