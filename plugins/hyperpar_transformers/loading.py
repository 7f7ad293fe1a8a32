"""Adds to the rules of a load what else `from_pretrained` does: ties, wider dtypes, and names to pass over."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping

from hyperpar.checkpoint.rules import Cast, Proposal, Rule, RuleRequest
from hyperpar.errors import InvalidValueError
from hyperpar_transformers import internals
from hyperpar_transformers.fitting import Files, Fit, best_fit
from hyperpar_transformers.models import Model, bare_path
from hyperpar_transformers.patterns import rules_for
from hyperpar_transformers.saving import matching
from hyperpar_transformers.steps import Tensor, changed
from hyperpar_transformers.tables import Table, table_of

# Each stored dtype, with those that hold all of its values. An 8-bit float is not here, since it needs its scales.
_WIDER_DTYPES = {"bfloat16": ("float32", "float64"), "float16": ("float32", "float64"), "float32": ("float64",)}
_QUANTIZED_DTYPES = ("float8", "float4", "int8", "uint8", "int32")


def propose_for_loading(model: Model, files: Files, request: RuleRequest, may_move: bool) -> Proposal:
    table = table_of(model.module)
    fit = best_fit(model, table, files, request, may_move)
    unused = _unused(fit, files)
    _refuse_quantized(model, fit, files, unused, request)
    if not fit.present:
        return Proposal([*fit.rules, *fit.moves])

    lacking = [key for key in model.names if key not in fit.present]
    holders = dict(_holders_of_ties(model, table, fit, files, lacking))
    absent = matching((key for key in lacking if key not in holders), internals.absent_patterns(model.module))
    return Proposal(
        rules=[*_widening(model, fit, files, holders), *fit.rules, *fit.moves],
        notes=[*_notes_on_untied(model, holders), *_notes_on_ambiguity(model, fit, files)],
        spare=_spare(model, table, unused),
        absent=[model.prefix + model.names[key] for key in absent],
        omitted_ties={name: holder for key, holder in holders.items() for name in fit.wanted[key]},
    )


def _unused(fit: Fit, files: Files) -> dict[str, str]:
    """For each stored key under the model's prefix that this rank does not ask for, the whole name."""
    used = {files.spelling(name) for tensors in fit.wanted.values() for name in tensors}
    names = {key: files.spelling(fit.stored_prefix + key) for key in files.under(fit.stored_prefix)}
    return {key: name for key, name in names.items() if name is not None and name not in used}


def _spare(model: Model, table: Table, unused: Mapping[str, str]) -> list[str]:
    patterns = internals.spare_patterns(model.module)
    if not patterns:
        return []
    keys = {stored_key: table.key_for(stored_key) for stored_key in unused}
    spare_keys = set(matching({*keys, *keys.values()}, patterns))
    return [unused[stored_key] for stored_key, key in keys.items() if key in spare_keys or stored_key in spare_keys]


def _holders_of_ties(
    model: Model, table: Table, fit: Fit, files: Files, lacking: list[str]
) -> Iterator[tuple[str, str]]:
    """Each key that the files omit because it is tied, with the stored name of its data.

    The program's own tensors need not be tied: a pipeline stage may have only one of them, and `to_empty` unties them.
    """
    ties = internals.declared_ties(model.module)
    tied_keys = {*ties, *ties.values()}
    converted = {key for pairing in fit.pairings if pairing.operations for key in pairing.keys}
    omitted = [key for key in lacking if key in tied_keys and key not in converted]
    if not omitted:
        return
    names: dict[str, str | None] = {}
    for pairing in table.found(files.under(fit.stored_prefix), tied_keys | model.all_keys):
        if not pairing.operations:
            names[pairing.keys[0]] = files.spelling(fit.stored_prefix + pairing.stored_keys[0])
    names |= {key: files.spelling(next(iter(fit.wanted[key]))) for key in fit.present - converted}
    for key in omitted:
        source = ties.get(key, key)
        partners = [source, *(alias for alias, own in ties.items() if own == source)]
        holder = next(filter(None, map(names.get, partners)), None)
        if holder is not None and len(fit.wanted[key]) == 1:
            yield key, holder


def _widening(model: Model, fit: Fit, files: Files, holders: Mapping[str, str]) -> list[Rule]:
    tensors = {name: Tensor(name, tensor.shape) for name, tensor in model.tensors.items()}
    for key, name in model.names.items():
        stored = [files.get(own) for own in ([holders[key]] if key in holders else fit.wanted[key])]
        dtypes = {tensor.dtype for tensor in stored if tensor is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else ""
        if model.tensors[name].dtype in _WIDER_DTYPES.get(dtype, ()):
            changed(tensors[name], Cast, tensors[name].shape, dtype=dtype)
    return rules_for(list(tensors.values()), model.prefix)


def _refuse_quantized(model: Model, fit: Fit, files: Files, unused: Mapping[str, str], request: RuleRequest) -> None:
    """Otherwise the load's error would advise a cast, which takes no account of the scales."""
    if getattr(model.module, "hf_quantizer", None) is not None:
        return
    own_dtypes = {name: tensor.dtype for tensors in fit.wanted.values() for name, tensor in tensors.items()}
    for name in (*own_dtypes, *unused.values()):
        stored = files.get(name)
        if stored is not None and stored.dtype.startswith(_QUANTIZED_DTYPES) and stored.dtype != own_dtypes.get(name):
            method = _quantization_method(request)
            if method is None:
                return
            raise InvalidValueError(
                f"{files.metadata.location} is quantized with {method} ({name} is {stored}), and no rule can undo "
                "that. Load it with from_pretrained"
            )


def _quantization_method(request: RuleRequest) -> str | None:
    try:
        settings = json.loads(request.read_file("config.json") or b"{}")["quantization_config"]
        return f"{settings.get('quant_method', 'some method')!s:.80}"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # a load needs no config
        return None


def _notes_on_untied(model: Model, holders: Mapping[str, str]) -> list[str]:
    if not holders:
        return []
    parameters = {bare_path(name): id(own) for name, own in model.module.named_parameters(remove_duplicate=False)}
    name_counts = Counter(parameters.values())
    ties = internals.declared_ties(model.module)
    untied = [key for key in holders if ties.get(key) in parameters and name_counts[parameters.get(key, 0)] == 1]
    return [
        f"{model.prefix}{key} gets a copy of {holders[key]}, since the config ties them. They are not tied in this "
        "model, so training will part them; call tie_weights() first if it should not"
        for key in untied
    ]


def _notes_on_ambiguity(model: Model, fit: Fit, files: Files) -> list[str]:
    """A conversion that keeps all names and shapes leaves no trace in the files."""
    as_in_memory = {fit.stored_prefix + name: model.tensors[name].shape for name in model.names.values()}
    wanted = {name: tensor.shape for tensors in fit.wanted.values() for name, tensor in tensors.items()}
    if wanted != as_in_memory or not fit.rules:
        return []
    return [
        f"{type(model.module).__name__} has the same names and shapes in its published files as in memory, but not the "
        f'same contents. {files.metadata.location} is taken to be as published; if it is not, load it without "auto"'
    ]
