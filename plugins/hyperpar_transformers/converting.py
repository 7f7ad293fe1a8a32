"""A conversion has no objects, so its models are built from their configs, and found by their keys."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperpar.checkpoint.rules import Proposal, Rule, RuleRequest
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.metadata import Metadata, is_under, renamed
from hyperpar_transformers.building import build_models, parse_config
from hyperpar_transformers.fitting import Files, best_fit, prefix_after_rules
from hyperpar_transformers.models import Model, bare_path, count_prefixes, own_shapes, tensors_under
from hyperpar_transformers.pairings import INDEX, Pairing
from hyperpar_transformers.saving import aliases_of, as_rules, in_state
from hyperpar_transformers.tables import table_of

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."
_OTHER_FRAMEWORKS = ("flax.", "equinox.", "mindspore.", "mindformers.")
_OTHER_MAKERS = ("jax", "orbax", "flax", "mindspore")


def propose_for_converting(request: RuleRequest) -> Iterator[Proposal]:
    class_names = [name for names in request.class_names.values() for name in names]
    is_other_framework = any(name.startswith(_OTHER_FRAMEWORKS) for name in class_names)
    # Another framework's layers may have been given PyTorch's names by now.
    sources = map(request.source_of, request.tensors)
    has_weights = any(own.name.endswith(".weight") and own.maker not in _OTHER_MAKERS for own in sources)
    if is_other_framework or not has_weights:
        return
    texts = _config_texts(request)
    if not texts and any(name.startswith("transformers.models.") for name in class_names):
        raise InvalidValueError(
            f'"auto" needs the {_CONFIG} of this model of transformers, and the source has none; give a directory '
            "that has it with --assets"
        )
    for place, text in texts.items():
        config = parse_config(text)
        if config is not None:
            yield from _proposals_for_config(config, place, request)


def _config_texts(request: RuleRequest) -> Mapping[str, str | bytes]:
    """Each config, by the name under which its model lies. A given one may be another model's, such as its base's."""
    recorded = {place: files[_CONFIG] for place, files in request.configs.items() if _CONFIG in files}
    given = None if recorded else request.read_file(_CONFIG)
    return recorded if given is None else {"": given}


def _proposals_for_config(config: dict[str, Any], place: str, request: RuleRequest) -> list[Proposal]:
    """For the first of the config's classes whose keys are among the names."""
    names = [name for name in request.tensors if is_under(name, place)]
    class_names = [
        name.rpartition(".")[2] for own, found in request.class_names.items() if is_under(own, place) for name in found
    ]
    is_known = False
    for module in build_models(config, class_names):
        is_known = True
        if proposals := _proposals_for_module(module, names, request):
            return proposals
    if is_known:
        note = f"no tensor has a name of the {config['model_type']} model of {_CONFIG}, so the names stay"
    else:
        note = f"{_CONFIG} is for a model with code of its own, which is not run, so the names stay"
    return [Proposal(notes=[note])]


def _proposals_for_module(module: Any, names: Sequence[str], request: RuleRequest) -> list[Proposal]:
    """One for each copy of the model that the names hold."""
    shapes = own_shapes(module)
    pairings = table_of(module).published(shapes)
    in_memory = count_prefixes(names, {pairing.keys[0] for pairing in pairings})
    most = max(in_memory.values(), default=0)
    most_as_published = max(count_prefixes(names, _first_stored_keys(pairings)).values(), default=0)
    if most_as_published > most:
        return [Proposal()]  # it has the published names already

    proposals = []
    for prefix in (prefix for prefix, count in in_memory.items() if count == most):
        tensors = tensors_under(request.tensors, prefix)
        model = Model(module, prefix, tensors, {bare_path(own): own for own in tensors if bare_path(own) in shapes})
        if _has_adapter(model, request):
            proposals.append(Proposal(notes=["the model has a PEFT adapter, so it keeps the names that PEFT expects"]))
            continue
        rules = _rules_for(model, pairings, request)
        is_sure = most > most_as_published
        proposal = Proposal(rules) if is_sure else _if_as_in_memory(model, pairings, shapes, rules)
        proposals.append(replace(proposal, aliases=aliases_of(model)))
    return proposals


def _has_adapter(model: Model, request: RuleRequest) -> bool:
    """A model keeps its adapter's config after a merge, but then has no tensors beside its own."""
    files = [name for place, own in request.configs.items() if is_under(model.prefix, place) for name in own]
    is_pefts = model.prefix.endswith(_PEFT_PREFIX) or any(name.endswith(_ADAPTER_CONFIG) for name in files)
    return is_pefts and len(model.names) < len(model.tensors)


def _first_stored_keys(pairings: Sequence[Pairing]) -> set[str]:
    return {pairing.stored_keys[0].replace(INDEX, "0") for pairing in pairings}


def _rules_for(model: Model, published: Sequence[Pairing], request: RuleRequest) -> Sequence[Rule]:
    """They lead to the names that `like` has, if there is one. The model stays under its own key."""
    if request.stored is None:
        return as_rules(model, published, stored={})
    like = request.stored
    likes_prefix = _prefix_in_like(model, published, like)
    own_prefix = prefix_after_rules(model, request)
    names = {own_prefix + name: likes_prefix + name for name in tensors_under(like.tensors, likes_prefix)}
    return best_fit(model, table_of(model.module), Files(renamed(like, names)), request, may_move=False).rules


def _prefix_in_like(model: Model, published: Sequence[Pairing], like: Metadata) -> str:
    """A state's key and a base model's prefix are both often `model`, so only the keys after them tell them apart."""
    counts = count_prefixes(like.tensors, model.all_keys | _first_stored_keys(published))
    if not counts:  # it may be the base model alone
        base = f"{model.module.base_model_prefix}."
        keys = {key.removeprefix(base) for key in model.all_keys | _first_stored_keys(published)}
        counts = count_prefixes(like.tensors, keys)
    return max(counts, key=counts.__getitem__, default="")


def _if_as_in_memory(
    model: Model, published: Sequence[Pairing], shapes: Mapping[str, Shape], rules: Sequence[Rule]
) -> Proposal:
    """For a source whose names are both the published ones and those in memory. Only its shapes may tell."""
    converted = [key for pairing in in_state(model, published) if pairing.operations for key in pairing.keys]
    if any(model.tensors[model.names[key]].shape != shapes[key] for key in converted):
        return Proposal()
    if not converted or not rules:
        return Proposal(rules)
    note = (
        f"{type(model.module).__name__} has the same names in its published files as in memory. The source is taken to "
        'be as in memory; if it is as published already, convert it without "auto"'
    )
    return Proposal(rules, notes=[note])
