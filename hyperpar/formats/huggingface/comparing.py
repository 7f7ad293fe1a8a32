"""Compares an export's names and shapes with those of weights that are known to fit its config."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from hyperpar.formats.huggingface.signs import Tensors
from hyperpar.metadata import is_under
from hyperpar.state.names import some_names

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
_HEAD = re.compile(r"(\w*(head|classifier|_outputs|_out)|cls|score|vocab_\w+)\.|final_logits_bias")
_NO_BASE_PREFIX = ("h.", "layers.", "encoder.", "decoder.")


class Prefix(NamedTuple):
    """A change to the base model's prefix, such as `transformer.`, with or without which transformers finds a name."""

    dropped: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped)


def best_prefix(names: Collection[str], expected: Collection[str]) -> Prefix:
    """The change after which most names are expected ones."""
    base = _commonest_prefix(expected)
    changes = [Prefix(), Prefix(added=base)]
    # Before names that have the base model's prefix, another one is a state's key, which transformers does not drop.
    if not all(name.startswith(base) or _HEAD.match(name) for name in expected):
        changes.append(Prefix(dropped=_commonest_prefix(names)))
    return max(changes, key=lambda change: _count_expected(map(change.apply, names), expected))


def enclosing_key(names: Collection[str], expected: Collection[str]) -> str | None:
    """The state's key, such as `model`, that holds most of the expected names. None if no single key stands out."""
    groups: dict[str, list[str]] = {}
    for name in names:
        key, _, rest = name.partition(".")
        groups.setdefault(key, []).append(rest)
    # Not all need be there: transformers has other names for some of them in memory.
    half = sum(not _OPTIONAL.search(name) for name in expected) / 2
    counts = {key: _best_count(group, expected) for key, group in groups.items()}
    keys = [key for key, count in counts.items() if count > half and count == max(counts.values())]
    if len(keys) != 1:
        return None
    (key,) = keys
    # What looks like a key may be the model's own first module, or its base model beside a head.
    has_other_layers = any(name.endswith(".weight") and not is_under(name, key) for name in names)
    count_without_key = _best_count(names, expected) if has_other_layers else _count_expected(names, expected)
    return key if counts[key] > count_without_key else None


def mismatches(tensors: Tensors, expected: Tensors, *, is_tied: bool, has_own_names: bool = False) -> Iterator[str]:
    """Each kind of difference that `from_pretrained` would not get over.

    Args:
        tensors: The export's.
        expected: Those that fit the config.
        is_tied: Whether transformers makes the output layer from the embedding.
        has_own_names: Whether a model of transformers named the tensors. It opens those names, although it may publish
            its weights under others.
    """
    change = best_prefix(tensors, expected)
    own = {_spelling(change.apply(name)): name for name in tensors if not _OPTIONAL.search(name)}
    theirs = {_spelling(name): name for name in expected if not _OPTIONAL.search(name)}
    reshaped = [
        f"{own[name]} is {list(tensors[own[name]].shape)} and not {list(expected[theirs[name]].shape)}"
        for name in own
        if name in theirs and tensors[own[name]].shape != expected[theirs[name]].shape
    ]
    if reshaped:
        yield some_names(reshaped)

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
    lacking = f"the export lacks {some_names([theirs[name] for name in missing])}"
    if missing and not unknown:
        yield lacking
    elif missing and not has_own_names:
        found = some_names([own[name] for name in unknown])
        yield f"{lacking}, and has {found}, which will do only if transformers calls them so in memory"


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
