"""Offers a Megatron model under the other names and dtypes that a program may have for it."""

from collections.abc import Mapping

from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.run_names import MODEL, OPTIMIZER
from hyperpar.state.optimizers.record import MASTER_COPY

# `torch_dist` always has the names of Transformer Engine's layers, in which a norm is a part of the next linear layer.
_SEPARATE_NORMS = {
    ".self_attention.linear_qkv.layer_norm_": ".input_layernorm.",
    ".mlp.linear_fc1.layer_norm_": ".pre_mlp_layernorm.",
}


def renamed_views(reader: Reader) -> list[Reader]:
    """Views with the optimizer's float32 copies as the weights, with separate norms, and with both."""
    as_stored = {name: name for name in reader.metadata.names}
    choices = [as_stored]
    for change in _with_master_weights, _with_separate_norms:
        choices += [changed for changed in map(change, choices) if changed != as_stored and changed not in choices]
    return [RenamedReader(reader, stored_names) for stored_names in choices[1:]]


def _with_master_weights(stored_names: Mapping[str, str]) -> dict[str, str]:
    prefix = f"{OPTIMIZER}.{MASTER_COPY}."
    masters = {f"{MODEL}.{name.removeprefix(prefix)}": name for name in stored_names if name.startswith(prefix)}
    replaced = {name: master for name, master in masters.items() if name in stored_names}
    used = set(replaced.values())
    return {name: replaced.get(name, stored) for name, stored in stored_names.items() if name not in used}


def _with_separate_norms(stored_names: Mapping[str, str]) -> dict[str, str]:
    changed = {}
    for name, stored in stored_names.items():
        for fused, separate in _SEPARATE_NORMS.items():
            name = name.replace(fused, separate)
        changed[name] = stored
    return changed
