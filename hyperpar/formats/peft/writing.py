"""Plans an export of a model's adapters, as a `PeftModel`'s `save_pretrained` would write them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hyperpar.errors import HyperparError, InvalidValueError, UnsupportedFormatError
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from hyperpar.formats.huggingface.configs import Config, as_plain_utf8, config_bytes, parse_config
from hyperpar.formats.huggingface.reading import shown_annotations
from hyperpar.formats.huggingface.shards import Shards
from hyperpar.formats.huggingface.writing import plan_model, plan_tensors, published_view
from hyperpar.formats.peft.configs import BASE_KEY, check_fits, config_path, find_config, vocabulary_of
from hyperpar.formats.peft.finding import Adapted, adapted_keys, changed_base_weights, find_adapted
from hyperpar.formats.peft.names import DEFAULT_ADAPTER, KNOWN_METHODS, for_transformers, in_file, is_adapter_tensor
from hyperpar.formats.peft.notes import on_base_weights, on_initialisation, on_transformers, warn_or_raise
from hyperpar.formats.peft.reading import ADAPTER_NOTE, STEM, shows_adapters
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.state.names import some_names

_FOLDER_NAME = re.compile(r"[^./\\\0]{1,100}")


class _Adapter(NamedTuple):
    name: str
    config: Config
    names: dict[str, str]
    """For each name in its file, the checkpoint's."""


def plan_model_or_adapter(request: ExportRequest) -> ExportPlan:
    """For `hf`. transformers opens an adapter's directory too, on the base model that its config names."""
    stored = request.reader.metadata
    if adapted_keys(stored):
        return _plan_adapted_model(request)
    plan = plan_model(request)
    injected = [name for name in plan.tensors if in_file(name) is not None]
    if not injected or stored.format == "hf":
        return plan
    warning = f"warning: {injected[0]} is an adapter's, which the plain model has no place for; pass --to peft"
    return replace(plan, notes=[*plan.notes, warning])


def _plan_adapted_model(request: ExportRequest) -> ExportPlan:
    """Like every export to `hf`, it has all the tensors, so that `load` restores from it what the source held."""
    tensors = plan_tensors(request)
    try:
        adapter = _plan(request, is_for_transformers=True)
    except HyperparError as error:
        return replace(tensors, notes=[warn_or_raise(error, request.assets)])

    def write(path: Path) -> None:
        adapter.write(path)
        tensors.write(path)

    note = "all the tensors are in model*.safetensors too, which transformers ignores here; --to peft leaves those out"
    return replace(tensors, write=write, assets=adapter.assets, notes=[*adapter.notes, note])


def plan_adapters(request: ExportRequest) -> ExportPlan:
    """For `peft`."""
    return _plan(request, is_for_transformers=False)


def _plan(request: ExportRequest, is_for_transformers: bool) -> ExportPlan:
    stored = request.reader.metadata
    adapted = find_adapted(stored)
    adapters, notes = _adapters(request, adapted)
    # Beside a model's config, transformers would look for that model's weights.
    assets = {
        name: data
        for name, data in request.assets.items()
        if name not in (CONFIG, GENERATION_CONFIG) and name.rpartition("/")[2] != ADAPTER_CONFIG
    }
    parts = []
    tensors: dict[str, StoredTensor] = {}
    carried: dict[str, str] = {}
    for adapter in adapters:
        is_at_top = len(adapters) == 1 or adapter.name == DEFAULT_ADAPTER
        folder = "" if is_at_top else f"{adapter.name}/"
        config = _with_base(adapter.config, request, is_for_transformers)
        given = as_plain_utf8(request.assets.get(folder + ADAPTER_CONFIG, b""))
        assets[folder + ADAPTER_CONFIG] = given if parse_config(given) == config else config_bytes(config)
        header = shown_annotations(stored)
        if is_at_top and adapter.name != DEFAULT_ADAPTER:
            header[ADAPTER_NOTE] = adapter.name
        names = {for_transformers(name) if is_for_transformers else name: own for name, own in adapter.names.items()}
        parts.append(Shards(RenamedReader(request.reader, names), folder + STEM, header))
        tensors |= {folder + name: stored.tensors[own] for name, own in names.items()}
        carried = {own: folder + name for name, own in names.items()} | carried
        if folder:
            notes.append(f"the adapter {adapter.name} is in {folder}, from where load_adapter opens it")
    if is_for_transformers:
        notes += on_transformers(parse_config(assets.get(ADAPTER_CONFIG)), tensors, request.assets)
    notes += on_base_weights(adapted, carried, request.assets)

    def write(path: Path) -> None:
        for part in parts:
            part.write(path)

    return ExportPlan(tensors=tensors, carried=carried, write=write, assets=assets, notes=notes)


def _adapters(request: ExportRequest, adapted: Adapted) -> tuple[list[_Adapter], list[str]]:
    stored = request.reader.metadata
    recorded = stored.configs.get(adapted.key, {})
    own_tensors = adapted.adapters or {stored.annotations.get(ADAPTER_NOTE, DEFAULT_ADAPTER): {}}
    _check_has_adapter(stored, adapted)
    like = () if request.like is None else published_view(request.like).metadata.tensors
    vocabulary = vocabulary_of(request.assets)
    adapters = []
    notes = []
    for name, own in own_tensors.items():
        if not _FOLDER_NAME.fullmatch(name):
            raise InvalidValueError(f"the adapter {name!r} cannot be a folder's name; rename it with a rule")
        config, on_config = find_config(name, recorded, request.assets, is_only=len(own_tensors) == 1)
        if own or recorded:
            _check_is_known(config)
        base = changed_base_weights(stored, adapted, config, vocabulary, like) if own else adapted.others
        names = base | own
        check_fits(name, config, {new: stored.tensors[source] for new, source in names.items()})
        adapters.append(_Adapter(name, config, names))
        notes += on_config
        notes += on_initialisation(config) if own else []
    lacking = [path for path in recorded if path.endswith(ADAPTER_CONFIG) and path not in map(config_path, own_tensors)]
    notes += [f"{path} is left out, since the checkpoint has none of that adapter's tensors" for path in lacking]
    return adapters, notes


def _check_has_adapter(stored: Metadata, adapted: Adapted) -> None:
    """Without an adapter's name among them, the tensors must have the names of an adapter's file already."""
    if adapted.adapters or shows_adapters(stored):
        return
    configs = [text for path, text in stored.configs.get(adapted.key, {}).items() if path.endswith(ADAPTER_CONFIG)]
    for text in configs:
        _check_is_known(parse_config(text) or {})
    if not any(map(is_adapter_tensor, adapted.others)):
        raise InvalidValueError(
            f"expected an adapter's tensors, such as lora_A's, in {stored.location}, found "
            f"{some_names(list(stored.tensors)) or 'no tensors'}. For a whole model, pass --to hf. For another method "
            f"than {', '.join(KNOWN_METHODS)}, load the checkpoint into the PeftModel and call its save_pretrained"
        )


def _check_is_known(config: Config) -> None:
    if config.get("peft_type") not in KNOWN_METHODS:
        raise UnsupportedFormatError(
            f"hyperpar exports the adapters of {', '.join(KNOWN_METHODS)}, found {config.get('peft_type')!r:.40}; load "
            "the checkpoint into the PeftModel, and call its save_pretrained"
        )


def _with_base(config: Config, request: ExportRequest, is_for_transformers: bool) -> Config:
    """PEFT is given its base model. transformers must find it, so there the directory that the user named wins."""
    if request.base is not None and (is_for_transformers or not config.get(BASE_KEY)):
        return config | {BASE_KEY: request.base.location}
    return config
