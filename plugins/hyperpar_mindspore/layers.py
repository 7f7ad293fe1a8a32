"""The rules that `"auto"` stands for with MindSpore's standard layers. A conversion needs no MindSpore for this.

The layers of `mint.nn` have PyTorch's conventions already, and so do `nn.Dense`, the recurrent layers and attention.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.checkpoint.rules import Proposal, RuleProvider, RuleRequest
from hyperpar.platform.trainable import Trainable
from hyperpar_layers.changes import Change
from hyperpar_layers.like import Counterparts
from hyperpar_layers.names import child_of, enclosing_modules, last_part, parent_of, some_names
from hyperpar_layers.proposing import proposal_for
from hyperpar_layers.survey import NEUTRAL_MAKERS, Layer, Survey, by_module

_STATISTICS_KEYS = {"moving_mean": "running_mean", "moving_variance": "running_var"}
_NORM_KEYS = {"gamma": "weight", "beta": "bias", **_STATISTICS_KEYS}
_UNIQUE_KEYS = ("embedding_table", *_STATISTICS_KEYS)
_OWN_KEYS = ("gamma", "beta", "w", "a", *_UNIQUE_KEYS)  # `a` is the `Parameter.name` of a PReLU's `w`
_FEED_FORWARD_NAMES = {"dense1": "linear1", "dense2": "linear2"}

_Tensors = Mapping[str, str]
"""A module's tensors' names, by their last parts."""


def propose(request: RuleRequest) -> Proposal | None:
    names = _mindspore_names(request)
    if not names:
        return None
    model = _Model(request, names)
    layers = list(model.layers())
    survey = Survey(request, layers, _OWN_KEYS)
    changes = {name: change for layer in layers if survey.wants(layer) for name, change in layer.changes.items()}
    absent = [name for name in changes if survey.checkpoint.exists and model.may_be_absent(name)]
    return proposal_for(survey, changes, names, model.notes(survey, changes), absent)


def propose_for_like(source: RuleRequest, like: RuleRequest) -> Proposal | None:
    """The source's names and shapes settle every doubt about the like's layers."""
    names = _mindspore_names(like)
    if not names:
        return None
    changes = dict.fromkeys(names, Change())
    for layer in _Model(like, names).layers():
        changes |= layer.changes
    return Proposal(last_rules=Counterparts(source, like, changes).rules_undoing(changes))


def _mindspore_names(request: RuleRequest) -> list[str]:
    """The tensors that may be MindSpore's. A PyTorch model may have a `gamma` too."""
    makers = {name: request.source_of(name).maker for name in request.tensors}
    looks_like_mindspore = any(last_part(name) in _UNIQUE_KEYS for name in makers if makers[name] in NEUTRAL_MAKERS)
    accepted = ("mindspore", *NEUTRAL_MAKERS) if looks_like_mindspore else ("mindspore",)
    return [name for name, maker in makers.items() if maker in accepted]


class _Model:
    """Knows a layer by its Cell. Where there is none, as in a conversion, it goes by names and shapes."""

    def __init__(self, request: RuleRequest, names: list[str]) -> None:
        self._request = request
        self._shapes = {name: request.tensors[name].shape for name in names}
        self._modules = by_module(names)
        self._enclosing = enclosing_modules(self._modules)
        self._cells_by_holder: dict[str, dict[str, Any]] = {}
        self._doubtful_convs: list[str] = []
        self._doubtful_slopes: list[str] = []

        windows = [shape[2:] for name, shape in self._shapes.items() if last_part(name) == "weight" and len(shape) == 4]
        # A window of 1 by 1 is as usual in a Conv2d, so the model's other convolutions have to tell.
        self._has_conv2d = any(rows > 1 for rows, _ in windows)
        self._seems_one_dimensional = not self._has_conv2d and any(columns > 1 for _, columns in windows)

    def layers(self) -> Iterator[Layer]:
        for module, tensors in self._modules.items():
            layer = self._with_weight(module, tensors) if "weight" in tensors else self._without_weight(module, tensors)
            if layer is not None:
                yield layer

    def may_be_absent(self, name: str) -> bool:
        """MindSpore's norms have all their Parameters even where PyTorch's have none."""
        key = last_part(name)
        cell = self._cell_of(name)
        if key in _STATISTICS_KEYS:
            return "_InstanceNorm" in _standard_classes(cell)
        return key in _NORM_KEYS and _is_norm_without_affine(cell)

    def notes(self, survey: Survey, changes: Mapping[str, Change]) -> list[str]:
        def unconfirmed(names: list[str]) -> list[str]:
            return [name for name in names if not survey.checkpoint.has(survey.renamed[name])]

        convs = [name for name in unconfirmed(self._doubtful_convs) if survey.kernel_in_like(name) is None]
        remedy = "If that is wrong, add a Reshape rule after 'auto'"
        guesses = {
            f"taken for Conv1d, though a Conv2d can have that shape. {remedy}": [
                own for own in convs if own in changes
            ],
            f"taken for Conv2d, though a Conv1d can have that shape. {remedy}": [
                own for own in convs if own not in changes
            ],
            "taken for PReLU's. If that is wrong, add a Rename rule after 'auto'": [
                own for own in unconfirmed(self._doubtful_slopes) if own in changes
            ],
        }
        return [f"{some_names(names)}: {guess}" for guess, names in guesses.items() if names]

    def _with_weight(self, module: str, tensors: _Tensors) -> Layer | None:
        weight = tensors["weight"]
        shape = self._shapes[weight]
        if last_part(module) in _FEED_FORWARD_NAMES:
            return self._feed_forward(module, tensors)
        if len(shape) != 4:
            return None
        cell = self._cell_of(weight)
        classes = _standard_classes(cell)
        if "Conv2d" in classes and getattr(cell, "data_format", None) == "NHWC":
            return Layer({weight: Change(dims=(0, 3, 1, 2))})
        if shape[2] != 1:
            return None
        # A Conv1d computes as a Conv2d whose window has one row.
        changes = {weight: Change(shape=(shape[0], shape[1], shape[3]))}
        if cell is not None:
            return Layer(changes, is_sure=not classes.isdisjoint({"Conv1d", "Conv1dTranspose"}))
        if shape[3] > 1 or not self._has_conv2d:
            self._doubtful_convs.append(weight)
        return Layer(changes, is_sure=self._seems_one_dimensional)

    def _feed_forward(self, module: str, tensors: _Tensors) -> Layer | None:
        """The standard transformer layers have PyTorch's names for all their other parts."""
        block = parent_of(module)
        if child_of(block, "self_attn.in_proj_weight") not in self._shapes:
            return None
        cell = self._cell_of(tensors["weight"], levels_up=2)
        is_standard = not _standard_classes(cell).isdisjoint({"TransformerEncoderLayer", "TransformerDecoderLayer"})
        new_module = child_of(block, _FEED_FORWARD_NAMES[last_part(module)])
        changes = {name: Change(name=child_of(new_module, key)) for key, name in tensors.items()}
        return Layer(changes, is_sure=cell is None or is_standard)

    def _without_weight(self, module: str, tensors: _Tensors) -> Layer | None:
        keys = tensors.keys()
        is_alone = module not in self._enclosing
        if "embedding_table" in keys:
            return Layer({tensors["embedding_table"]: Change(name=child_of(module, "weight"))})
        if keys == {"w"} and len(self._shapes[tensors["w"]]) == 1:
            cell = self._cell_of(tensors["w"])
            if cell is None:
                self._doubtful_slopes.append(tensors["w"])
            is_sure = is_alone if cell is None else "PReLU" in _standard_classes(cell)
            return Layer({tensors["w"]: Change(name=child_of(module, "weight"))}, is_sure)

        new_keys = {key: _NORM_KEYS[key] for key in keys if key in _NORM_KEYS and _NORM_KEYS[key] not in keys}
        changes = {tensors[key]: Change(name=child_of(module, new_key)) for key, new_key in new_keys.items()}
        # A lone `gamma` often scales a residual branch, and then has that name in PyTorch too.
        is_norm = is_alone and {"gamma", "beta"} <= keys <= _NORM_KEYS.keys()
        return Layer(changes, is_norm) if changes else None

    def _cell_of(self, name: str, levels_up: int = 1) -> Any:
        """The Cell that has a tensor, or one around that; None if the state does not hold it."""
        source = self._request.source_of(name)
        if source.holder is None or "mindspore" not in sys.modules:
            return None
        holder_name, holder = source.holder
        if holder_name not in self._cells_by_holder:
            from hyperpar_mindspore.cells import cells_of

            cells = cells_of(holder.model if isinstance(holder, Trainable) else holder)
            self._cells_by_holder[holder_name] = {child_of(holder_name, path): cell for path, cell in cells.items()}
        path = ".".join(source.name.split(".")[:-levels_up])
        return self._cells_by_holder[holder_name].get(path)


def _standard_classes(cell: Any) -> set[str]:
    """The names of the classes in `mindspore.nn` that it is an instance of."""
    return {base.__name__ for base in type(cell).__mro__ if base.__module__.startswith("mindspore.nn.")}


def _is_norm_without_affine(cell: Any) -> bool:
    """Most norms keep no `affine`, so a frozen `gamma` is the only sign."""
    has_affine_option = not _standard_classes(cell).isdisjoint({"_BatchNorm", "_InstanceNorm", "GroupNorm"})
    return has_affine_option and not getattr(cell, "affine", cell.gamma.requires_grad)


PROVIDER = RuleProvider("mindspore", propose, propose_for_like)
