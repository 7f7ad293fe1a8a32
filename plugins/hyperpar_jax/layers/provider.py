"""Finds Flax's standard layers by their variables' names, and proposes the rules that give them PyTorch's."""

from collections.abc import Collection, Mapping

from hyperpar.checkpoint.rules import Proposal, RuleRequest, TensorSource
from hyperpar.platform.registry import unwrap_name
from hyperpar_jax.layers.classes import class_of
from hyperpar_jax.layers.kernels import Kernels
from hyperpar_jax.layers.linen_collections import STATISTICS, Collections
from hyperpar_layers.changes import Change, Changes, can_be_named
from hyperpar_layers.names import child_of, enclosing_modules, last_part, parent_of
from hyperpar_layers.proposing import proposal_for
from hyperpar_layers.survey import NEUTRAL_MAKERS, Layer, Survey, by_module

_NORM_KEYS = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_OWN_KEYS = ("kernel", "embedding", "negative_slope", *_NORM_KEYS)
_JAX_MAKERS = ("jax", "orbax", "flax")
# Adafactor's statistics have their parameters' names, but not their shapes.
_FACTORED_MOMENTS = frozenset({"v_row", "v_col"})

_Tensors = Mapping[str, str]
"""A module's tensors' names, by their last parts."""


def propose(request: RuleRequest) -> Proposal | None:
    sources = flax_sources(request)
    if not sources:
        return None
    # Orbax keeps a variable's array under `.value`.
    boxed_names = {unwrap_name(name): name for name in sources}
    modules = modules_of(sources)
    layers = find_layers(request, modules)
    # The user's earlier rules may have renamed every layer's variables.
    is_known = bool(layers) or any(_key_of(source.name) == "kernel" for source in sources.values())
    choices = Collections(request, modules).choices() if is_known else [()]
    survey = _best_survey([Survey(request, list(layers.values()), _OWN_KEYS, rules) for rules in choices])

    kernels = Kernels(survey, [modules[module] for module in layers if "kernel" in modules[module]])
    changes: dict[str, Change] = {}
    for module, layer in layers.items():
        if survey.wants(layer):
            kernel = modules[module].get("kernel")
            changes |= layer.changes if kernel is None else kernels.changes(kernel)
    absent = []
    if changes:
        changes = _with_unboxing(changes, boxed_names)
        absent = _random_streams(request, sources)
    proposal = proposal_for(survey, changes, sources, kernels.notes(), absent)
    return proposal if is_known or proposal.last_rules else None


def flax_sources(request: RuleRequest) -> dict[str, TensorSource]:
    """The tensors that may be Flax's. A PyTorch model may have a `scale` too, or even a `kernel`."""
    names = (name for name in request.tensors if _FACTORED_MOMENTS.isdisjoint(name.split(".")))
    sources = {name: request.source_of(name) for name in names}
    possible = {name: source for name, source in sources.items() if source.maker in (*_JAX_MAKERS, *NEUTRAL_MAKERS)}
    keys = {_key_of(source.name) for source in possible.values()}
    looks_like_flax = "kernel" in keys and "weight" not in keys
    return {name: source for name, source in possible.items() if looks_like_flax or source.maker in _JAX_MAKERS}


def modules_of(names: Collection[str]) -> dict[str, dict[str, str]]:
    """As `by_module`, but it looks through the boxes."""
    boxed_names = {unwrap_name(name): name for name in names}
    return {
        module: {key: boxed_names[name] for key, name in tensors.items()}
        for module, tensors in by_module(boxed_names).items()
    }


def _key_of(name: str) -> str:
    return last_part(unwrap_name(name))


def _with_unboxing(changes: Changes, boxed_names: Mapping[str, str]) -> dict[str, Change]:
    """Also takes `.value` off the names that would otherwise stay, such as those of biases."""
    unboxed = dict(changes)
    for plain_name, name in boxed_names.items():
        change = changes.get(name, Change())
        if plain_name != name and change.name is None and can_be_named(name):
            unboxed[name] = change._replace(name=plain_name)
    return unboxed


def find_layers(request: RuleRequest, modules: Mapping[str, _Tensors]) -> dict[str, Layer]:
    """By module. A layer with a kernel has only its new name so far."""
    enclosing = enclosing_modules(modules)
    layers = {}
    for module, tensors in modules.items():
        changes = {} if "weight" in tensors else _standard_changes(request, module, tensors)
        if changes:
            # A block may have a `scale` or an `embedding` of its own, beside its layers.
            is_standard = "kernel" in tensors or (module not in enclosing and _is_whole_layer(request, tensors))
            layers[module] = Layer(changes, is_standard)
    return layers


def _standard_changes(request: RuleRequest, module: str, tensors: _Tensors) -> dict[str, Change]:
    dim_counts = {key: len(request.tensors[name].shape) for key, name in tensors.items()}
    weight = child_of(module, "weight")
    if "kernel" in tensors:
        layer_class = class_of(request.source_of(tensors["kernel"]))
        is_covered = dim_counts["kernel"] >= 2 and (layer_class is None or layer_class.is_covered)
        return {tensors["kernel"]: Change(name=weight)} if is_covered else {}
    if dim_counts.get("embedding", 0) >= 2:
        return {tensors["embedding"]: Change(name=weight)}
    if "negative_slope" in tensors:
        slope = tensors["negative_slope"]
        return {slope: Change(shape=(*request.tensors[slope].shape, 1), name=weight)}
    of_norm = {key: name for key, name in tensors.items() if key in _NORM_KEYS and dim_counts[key] >= 1}
    return {name: Change(name=child_of(module, _NORM_KEYS[key])) for key, name in of_norm.items()}


def _is_whole_layer(request: RuleRequest, tensors: _Tensors) -> bool:
    keys = tensors.keys()
    if keys == {"mean", "var"}:  # a normaliser of observations has these too
        source = request.source_of(tensors["mean"])
        return STATISTICS in source.name.split(".") or any(own.startswith("flax.nnx.nn.") for own in source.class_names)
    return keys - {"bias"} in ({"scale"}, {"mean", "var"}, {"scale", "mean", "var"}, {"embedding"}, {"negative_slope"})


def _best_survey(surveys: list[Survey]) -> Survey:
    """Chooses between the ways to treat Linen's collections. The last leaves them as they are."""
    usual = surveys[0]
    if len(surveys) == 1 or not usual.checkpoint.exists:
        return usual
    return max([surveys[-1], *surveys[:-1]] if usual.has_own_conventions else surveys, key=Survey.count_found)


def _random_streams(request: RuleRequest, names: Collection[str]) -> list[str]:
    """NNX keeps dropout's keys in the model, and PyTorch does not."""
    streams = (parent_of(name) for name in names if last_part(name) == "count")
    with_keys = [stream for stream in streams if child_of(stream, "key.key_impl") in request.other_names]
    return [child_of(stream, part) for stream in with_keys for part in ("count", "key.key_data", "key.key_impl")]
