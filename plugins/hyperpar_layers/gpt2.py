"""GPT-2 and its relatives store their linear layers, which they call `Conv1D`, as [in, out] and not as [out, in].

Other models use the same names for ordinary linear layers. One matrix is square, so a wrong choice for it would
raise no error. Therefore a whole block goes by its other matrices, or else by the config.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import msgspec

from hyperpar.checkpoint.rules import Rule, RuleRequest, Transpose, Trial
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform.registry import unwrap_name
from hyperpar_layers.changes import Change, rules_for
from hyperpar_layers.names import last_part
from hyperpar_layers.survey import Checkpoint

_MODEL_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder")
_WEIGHT = re.compile(r"(?P<block>|.*\.)(?P<layer>(attn|crossattention|mlp)\.(c_attn|q_attn|c_fc|c_proj))\.weight")
# These have more outputs than inputs, so their shapes tell which way they are stored.
_WIDENING_LAYERS = ("attn.c_attn", "mlp.c_fc")
_MASKS = ("attn.bias", "attn.masked_bias", "crossattention.bias", "crossattention.masked_bias")


class _Config(msgspec.Struct):
    model_type: object = None


class _Weight(NamedTuple):
    stored_name: str
    shape: Shape
    is_users_business: bool
    """Whether the user's own rules say how it is stored."""


_Block = dict[str, _Weight]
"""By the layers' names within the block."""


class Conv1dLayers:
    """The tensors that would be stored under the names of such layers.

    Args:
        request: What the provider was asked.
        trials: What the provider's rules, and then the user's, make of each tensor.
        names: The tensors that are the provider's concern.
    """

    def __init__(self, request: RuleRequest, trials: Mapping[str, Trial], names: Collection[str]) -> None:
        self._request = request
        self._checkpoint = Checkpoint(request)
        self._stored_names = [stored_name for trial in trials.values() for stored_name in trial.stored]
        self._blocks: dict[str, _Block] = {}
        for name in names:
            for stored_name, tensor in trials[name].stored.items():
                found = _WEIGHT.fullmatch(stored_name)
                if found is not None and len(tensor.shape) == 2:
                    weight = _Weight(stored_name, tensor.shape, self._is_users_business(name, trials[name]))
                    self._blocks.setdefault(found["block"], {})[found["layer"]] = weight

    def last_rules(self) -> list[Rule]:
        changes = {
            weight.stored_name: Change(dims=(1, 0))
            for prefix, block in self._blocks.items()
            if not _has_inputs_first(block) and self._stores_inputs_first(prefix)
            for weight in block.values()
            if not weight.is_users_business
        }
        return rules_for(changes, self._stored_names)

    def masks(self) -> list[str]:
        """Older files hold each block's causal mask, which is a constant."""
        names = (self._checkpoint.spelling(prefix + mask) for prefix in self._blocks for mask in _MASKS)
        tensors = self._checkpoint.tensors
        return [name for name in names if name in tensors and len(tensors[name].shape) in (0, 4)]

    def _is_users_business(self, name: str, trial: Trial) -> bool:
        source = self._request.source_of(name)
        key = last_part(unwrap_name(name))
        # A provider that renames a tensor also gives it PyTorch's layout, whatever the earlier rules did.
        rules = (*source.rules, *trial.rules) if key == "weight" else trial.rules
        was_renamed_by_hand = last_part(unwrap_name(source.name)) != key
        return was_renamed_by_hand or any(isinstance(rule, Transpose) for rule in rules)

    def _stores_inputs_first(self, block_prefix: str) -> bool:
        for layer in _WIDENING_LAYERS:
            stored = self._checkpoint.tensor(f"{block_prefix}{layer}.weight")
            if stored is not None and len(stored.shape) == 2 and stored.shape[0] != stored.shape[1]:
                return _is_wide(stored.shape)
        return self._model_type in _MODEL_TYPES

    @cached_property
    def _model_type(self) -> object:
        data = self._request.read_file("config.json")
        if data is None:
            return None
        try:
            return msgspec.convert(json.loads(data), _Config).model_type
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(
                f"'auto' needs the model_type in config.json, to tell which way GPT-2's layers are stored, but that is "
                f"not a JSON object ({error!s:.200}); copy the file again"
            ) from None


def with_inputs_first(shapes: Mapping[str, Shape]) -> set[str]:
    """The weights of the blocks whose shapes show that they are laid out as GPT-2's."""
    blocks: dict[str, _Block] = {}
    for name, shape in shapes.items():
        found = _WEIGHT.fullmatch(name)
        if found is not None and len(shape) == 2:
            blocks.setdefault(found["block"], {})[found["layer"]] = _Weight(name, shape, False)
    return {weight.stored_name for block in blocks.values() if _has_inputs_first(block) for weight in block.values()}


def _has_inputs_first(block: _Block) -> bool:
    """Whether the program's own layers are like GPT-2's already."""
    weights = (block[layer] for layer in _WIDENING_LAYERS if layer in block)
    first = next((weight for weight in weights if not weight.is_users_business), None)
    return first is not None and _is_wide(first.shape)


def _is_wide(shape: Shape) -> bool:
    return shape[1] > shape[0]
