"""Shows state that another tool arranged under the names that are asked for here, as by parameter for an optimizer."""

import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from hyperpar.checkpoint.aliasing import Aliased, names_of
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.builds import Build
from hyperpar.checkpoint.state.flatten import FlatState, Path
from hyperpar.checkpoint.state.nests import nest_of, steps_of
from hyperpar.checkpoint.state.optimizers.leaves import Site
from hyperpar.checkpoint.state.optimizers.record import RECORD, STEP, Form, Record, encode_each, record_text
from hyperpar.errors import MismatchError
from hyperpar.rules import Rules
from hyperpar.rules.mapping import apply_rules, name_leaf, value_leaf

_SIGNS = re.compile(
    r"(?:^|\.)(?:param_groups|mu|nu|trace|sum_of_squares|e_g|acc_grads|ema|moment1|moments|adam_m)(?:\.|$)"
)
_OPTAX = re.compile(r"(?P<state>(?:.*?\.)??)(?P<slot>mu|nu|trace)\.(?P<parameter>.+?)(?:\.value)?")
_MINDSPORE = re.compile(r"(?P<slot>moment1|moment2|moments|adam_m|adam_v)\.(?P<parameter>.+)")
_MINDSPORE_COUNTERS = ("global_step", "learning_rate", "beta1_power", "beta2_power", "momentum")
_MINDSPORE_SETTINGS = {"learning_rate": "lr", "momentum": "momentum"}
# Settings whose presence tells one of torch.optim's optimizers from another.
_TELLING = {"beta1", "amsgrad", "nesterov", "alpha", "rho", "lr_decay", "momentum_decay", "etas", "history_size"}
_SLOTS = (
    dict.fromkeys(("mu", "moment1", "adam_m"), "exp_avg")
    | dict.fromkeys(("nu", "moment2", "adam_v"), "exp_avg_sq")
    | dict.fromkeys(("trace", "moments", "momentum_buffer"), "momentum")
)


class Dialects:
    """`source` is what the load should read. `consumed` are stored names that it replaces with other leaves."""

    def __init__(self, source: Source, state: Any, rules: Rules, ignore: Callable[[str], bool]) -> None:
        self.source, self._rules = source, rules
        self.consumed: set[str] = set()
        self.as_stored: set[str] = set()
        """Optimizers that are stored as the pytrees or Cells that they are, and load best that way."""
        self._renamed: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._stored = source
        names = names_of(source)
        lists = [name for name, value in source.values.items() if _is_list_of_dicts(value)]
        has_signs = any(map(_SIGNS.search, names))
        if not (has_signs or lists):
            return
        sites = _Sites(ignore)
        sites.flatten(state)
        for name in lists:
            self._open_up(name, sites)
        for site in sites.found if has_signs else ():
            prefix = self._stored_prefix(site)
            inside = [name for name in names if name.startswith(prefix)]
            if any(name.startswith((f"{prefix}{RECORD}.", f"{prefix}exp_avg.")) for name in inside):
                continue
            if any(name.startswith(f"{prefix}param_groups") for name in inside):
                self._from_torch(site, prefix, inside)
            elif not rules and _is_stored_as_it_is(sites.objects[site.name], site.name, inside):
                self.as_stored.add(site.name)
            elif not self._from_optax(prefix, inside) and len(sites.found) == 1:
                self._from_mindspore(site, prefix, names)
        if self._renamed or self._values:
            kept = {name: name for name in names if name not in self._renamed and name not in self.consumed}
            self.source = Aliased(source, kept | {new: old for old, new in self._renamed.items()}, self._values)

    def originals(self, names: set[str]) -> set[str]:
        source = self.source
        if source is self._stored or not isinstance(source, Aliased):
            return names
        return {old for name in names if (old := source.original(name)) is not None} | self.consumed

    def _open_up(self, name: str, state: FlatState) -> None:
        """A list of `state_dict`s without tensors is stored as one value, and the state may hold their objects."""
        if any(own.startswith(f"{name}.") for own in state.values):
            items = FlatState()
            items.flatten({f"{name}.{index}": item for index, item in enumerate(self._stored.values[name])})
            self._values |= items.values
            self.consumed.add(name)

    def _stored_prefix(self, site: Site) -> str:
        name = apply_rules([name_leaf(site.name)], self._rules)[0][0].name if site.name else ""
        return f"{name}." if name else ""

    def _from_torch(self, site: Site, prefix: str, names: list[str]) -> None:
        """`state.<parameter>.<slot>` and `param_groups`. A parameter is a name, or a position as in `state_dict`."""
        source, slots = self._stored, dict[str, dict[str, str]]()
        for name in names:
            if name.startswith(f"{prefix}state."):
                key, _, slot = name.removeprefix(f"{prefix}state.").rpartition(".")
                slots.setdefault(key, {})[slot] = name
        listing = [name for name in names if f"{name}.".startswith(f"{prefix}param_groups.")]
        groups = _groups(source, listing)
        self.consumed |= {*listing, f"{prefix}state"}
        for group, parameters in zip(groups, self._parameter_names(site, prefix, groups), strict=True):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            settings |= dict(zip(("beta1", "beta2"), settings.pop("betas", ()), strict=False))
            is_own = site.view.lazy and _is_same_rule(settings, site.view.hyperparameters(0))
            for key, parameter in zip(group["params"], parameters, strict=True):
                own = {_SLOTS.get(slot, slot): name for slot, name in slots.get(str(key), {}).items()}
                self._renamed |= {name: f"{prefix}{slot}.{parameter}" for slot, name in own.items()}
                forms: dict[str, Form] = {
                    slot: "tensor" if name in source.tensors and slot != STEP else "value" for slot, name in own.items()
                }
                forms |= dict.fromkeys(own.keys() & _SLOTS.values(), "like_parameter")  # so that shapes are checked
                kind = site.view.kind if is_own else "a torch.optim optimizer"
                details = {STEP: "float32"} if STEP in own else {}
                record = Record(kind, encode_each(settings), forms, details=details)
                self._values[f"{prefix}{RECORD}.{parameter}"] = record_text(record)

    def _parameter_names(self, site: Site, prefix: str, groups: list[Mapping[str, Any]]) -> list[list[str]]:
        named = [group.get("param_names", group["params"]) for group in groups]
        if all(isinstance(name, str) for names in named for name in names):
            return named
        own: dict[int, list[str]] = {}
        for state, (place, *_) in zip(site.view.parameters, site.places, strict=True):
            leaf = value_leaf(site.prefix(RECORD) + place.name, place.link(site.prefix(RECORD)))
            stored = [leaf.name.removeprefix(f"{prefix}{RECORD}.") for leaf in apply_rules([leaf], self._rules)[0]]
            own.setdefault(state.group, []).extend(stored)
        sizes, own_sizes = [len(names) for names in named], [len(names) for names in own.values()]
        if not site.view.lazy or sizes != own_sizes:
            raise MismatchError(
                f"{prefix}state is stored by position, in groups of {sizes} parameters, so only a PyTorch optimizer "
                f"with the same groups can take it; this is {site.view.kind} with {own_sizes}. Load it there and "
                f"save it again, or leave it out with ignore={site.name!r}"
            )
        return list(own.values())

    def _from_optax(self, prefix: str, names: list[str]) -> bool:
        matches = {name: match for name in names if (match := _OPTAX.fullmatch(name.removeprefix(prefix)))}
        counts = [name for name in names if name.removesuffix(".value").endswith((".count", ".step"))]
        counts = [name for name in counts if name not in matches]
        for name, match in matches.items():
            self._renamed[name] = f"{prefix}{_SLOTS[match['slot']]}.{match['parameter']}"
            own = [count for count in counts if count.removesuffix(".value") == f"{prefix}{match['state']}count"]
            for count in (own or counts)[:1]:
                self._values[f"{prefix}{STEP}.{match['parameter']}"] = self._number(count)
        self.consumed.update(counts if matches else ())
        return bool(matches)

    def _from_mindspore(self, site: Site, prefix: str, names: list[str]) -> None:
        """A `.ckpt` has one flat list of names."""
        source = self._stored
        scalars = {
            name: source.read_tensor(name).reshape(())
            for name in _MINDSPORE_COUNTERS
            if name in source.tensors and prod(source.tensors[name].shape) == 1
        }
        settings = {own: scalars.pop(name) for name, own in _MINDSPORE_SETTINGS.items() if name in scalars}
        is_own = site.view.kind.startswith("mindspore.") and scalars.keys() == site.view.counters().keys()
        record = Record(site.view.kind if is_own else "a MindSpore optimizer", encode_each(settings))
        matches = {name: match for name in names if (match := _MINDSPORE.fullmatch(name))}
        record.slots = {_SLOTS[match["slot"]]: "like_parameter" for match in matches.values()}
        record.counters = encode_each(scalars)
        for name, match in matches.items():
            self._values[f"{prefix}{RECORD}.{match['parameter']}"] = record_text(record)
            self._renamed[name] = f"{prefix}{_SLOTS[match['slot']]}.{match['parameter']}"
            self.consumed.update(_MINDSPORE_COUNTERS)
            if "global_step" in names:
                self._values[f"{prefix}{STEP}.{match['parameter']}"] = self._number("global_step")

    def _number(self, name: str) -> int:
        source = self._stored
        return int(source.values[name] if name in source.values else source.read_tensor(name).max())


class _Sites(FlatState):
    def __init__(self, ignore: Callable[[str], bool]) -> None:
        super().__init__()
        self._ignore = ignore
        self.found: list[Site] = []
        self.objects: dict[str, Any] = {}

    def _optimizer(self, optimizer: Any, view: Any, name: str, path: Path) -> Build:
        self.objects[name] = optimizer
        return super()._optimizer(optimizer, view, name, path)

    def _leaves_out(self, name: str) -> bool:
        return self._ignore(name)

    def _optimizer_leaves(self, site: Site, path: Path) -> Build:
        self.found.append(site)
        return lambda loaded: None


def _is_list_of_dicts(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_same_rule(stored: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    decay = "decoupled_weight_decay"  # AdamW, against Adam; older files do not say
    return _TELLING & stored.keys() == _TELLING & own.keys() and stored.get(decay, own.get(decay)) == own.get(decay)


def _is_stored_as_it_is(optimizer: Any, name: str, stored: list[str]) -> bool:
    plain = FlatState()
    plain.plain_optimizers = {name}
    plain.flatten({name: optimizer} if name else optimizer)
    return bool(plain.tensors) and plain.tensors.keys() <= {*stored, *(name.removesuffix(".value") for name in stored)}


def _groups(source: Source, names: list[str]) -> list[Mapping[str, Any]]:
    groups = nest_of(source, names, source.read_tensor)
    for _, key in steps_of(source, names[0]):
        groups = groups[key]
        if key == "param_groups":
            break
    groups = list(groups.values()) if isinstance(groups, dict) else groups
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        raise MismatchError(f"{names[0]} is not part of a list of parameter groups; leave it out with ignore=")
    return groups
