"""Compares an export's names and shapes with those of weights that are known to fit its config."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from math import prod
from typing import NamedTuple

from hyperpar.formats.huggingface.signs import Tensors
from hyperpar.metadata import StoredTensor, is_under

# transformers takes either spelling of these.
_OLDER_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# Published files may hold these, and transformers does without them.
_OPTIONAL = re.compile(
    r"(^|\.)(masked_bias|causal_mask|position_ids|token_type_ids|inv_freq|num_batches_tracked|masked_spec_embed)$"
    r"|(^|\.)(attn|attention|crossattention)\.bias$|^(\w+\.)?pooler\.|^mtp\.|EncDecAttention\.relative_attention_bias"
)
_OUTPUT_LAYER = re.compile(r"(lm_head|embed_out)\.weight")
# A task's head lies beside the base model, and so never has its prefix.
_HEAD = re.compile(r"(\w*(head|classifier|_outputs|_out)|cls|score|vocab_\w+)\.|final_logits_bias")
_MAX_KEY_DEPTH = 3
_NO_BASE_PREFIX = ("h.", "layers.", "encoder.", "decoder.")


class Prefix(NamedTuple):
    """A change to the base model's prefix, such as `transformer.`, with or without which transformers finds a name."""

    dropped: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped)


class Comparison(NamedTuple):
    reshaped: list[str]
    """A phrase on each tensor that has another shape."""
    missing: list[str]
    unknown: list[str]
    """The export's names that are not expected."""
    may_be_renamed: bool
    """Whether the unknown tensors have enough elements to be the missing ones under other names."""


def best_prefix(names: Collection[str], expected: Collection[str]) -> Prefix:
    """The change after which most names are expected ones."""
    base = _commonest_prefix(expected)
    changes = [Prefix(), Prefix(added=base)]
    # If the expected names have the base model's prefix already, a further one must be a key of the training state.
    # transformers does not drop that.
    if not all(name.startswith(base) or _HEAD.match(name) for name in expected):
        changes.append(Prefix(dropped=_commonest_prefix(names)))
    return max(changes, key=lambda change: _count_expected(map(change.apply, names), expected))


def enclosing_key(tensors: Tensors, expected: Tensors, depth: int = 1) -> str | None:
    """The state's key, such as `app.model`, that holds the expected weights. None if no single key stands out."""
    groups: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        key, _, rest = name.partition(".")
        groups.setdefault(key, {})[rest] = tensor
    # transformers may have other names in memory than in its files, so a key qualifies by its number of elements.
    half = _element_count(expected) / 2
    counts = {key: _best_count(group, expected) for key, group in groups.items() if _element_count(group) > half}
    keys = [key for key, count in counts.items() if count == max(counts.values())]
    if len(keys) != 1:
        return None
    (key,) = keys
    if not counts[key] and not _best_count(tensors, expected):  # it may be an outer key, as Lightning's `state_dict` is
        inner = enclosing_key(groups[key], expected, depth + 1) if depth < _MAX_KEY_DEPTH else None
        return None if inner is None else f"{key}.{inner}"
    # What looks like a key may be the model's own first module, or its base model beside a head.
    has_other_layers = any(name.endswith(".weight") and not is_under(name, key) for name in tensors)
    count_without_key = _best_count(tensors, expected) if has_other_layers else _count_expected(tensors, expected)
    return key if counts[key] > count_without_key else None


def compare(tensors: Tensors, expected: Tensors, *, is_tied: bool) -> Comparison:
    """Finds the differences that `from_pretrained` may not get over.

    Args:
        tensors: The export's.
        expected: Those that fit the config.
        is_tied: Whether transformers makes the output layer from the embedding.
    """
    change = best_prefix(tensors, expected)
    own = {_spelling(change.apply(name)): name for name in tensors if not _OPTIONAL.search(name)}
    theirs = {_spelling(name): name for name in expected if not _OPTIONAL.search(name)}
    reshaped = [
        f"{own[name]} is {list(tensors[own[name]].shape)} and not {list(expected[theirs[name]].shape)}"
        for name in own
        if name in theirs and tensors[own[name]].shape != expected[theirs[name]].shape
    ]

    unknown, missing = _without_experts(
        [name for name in own if name not in theirs], [name for name in theirs if name not in own]
    )
    base = _commonest_prefix(theirs)
    has_heads = base not in _NO_BASE_PREFIX and not change.dropped and any(name.startswith(base) for name in own)
    if has_heads:  # the export may be for another task, or be the base model alone
        needs_output_layer = not (unknown or change.added)
        missing = [
            name for name in missing if name.startswith(base) or (needs_output_layer and _OUTPUT_LAYER.fullmatch(name))
        ]
    if is_tied:
        missing = [name for name in missing if not _OUTPUT_LAYER.fullmatch(name)]
    lacking = {theirs[name]: expected[theirs[name]] for name in missing}
    extra = {own[name]: tensors[own[name]] for name in unknown}
    return Comparison(reshaped, list(lacking), list(extra), _element_count(extra) >= _element_count(lacking))


def _without_experts(unknown: list[str], missing: list[str]) -> tuple[list[str], list[str]]:
    """transformers joins the experts in memory, and may rename the block that holds them. It opens either form."""
    unknown_blocks, missing_blocks = (
        tuple({name.partition("experts.")[0] for name in names if ".experts." in name}) for names in (unknown, missing)
    )
    if not unknown_blocks or not missing_blocks:
        return unknown, missing
    return (
        [name for name in unknown if not name.startswith(unknown_blocks)],
        [name for name in missing if not name.startswith(missing_blocks)],
    )


def _element_count(tensors: Tensors) -> int:
    return sum(prod(tensor.shape) for name, tensor in tensors.items() if not _OPTIONAL.search(name))


def _best_count(names: Collection[str], expected: Collection[str]) -> int:
    return _count_expected(map(best_prefix(names, expected).apply, names), expected)


def _count_expected(names: Iterable[str], expected: Iterable[str]) -> int:
    return len(set(map(_spelling, names)).intersection(map(_spelling, expected)))


def _spelling(name: str) -> str:
    for older, newer in _OLDER_ENDINGS.items():
        if name.endswith(f".{older}"):
            return name.removesuffix(older) + newer
    return name


def _commonest_prefix(names: Iterable[str]) -> str:
    counts = Counter(name.partition(".")[0] for name in names if "." in name)
    return f"{counts.most_common(1)[0][0]}." if counts else ""
