"""Plans an export of a model, as `save_pretrained` would write it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from hyperpar.formats.huggingface.comparing import best_prefix, enclosing_key
from hyperpar.formats.huggingface.configs import (
    Config,
    as_plain_utf8,
    differences,
    generation_differences,
    parse_config,
    with_dtype_of,
)
from hyperpar.formats.huggingface.models import names_within, only_model_key, weights_of
from hyperpar.formats.huggingface.reading import MODEL_KEY_NOTE, REST_FOLDER, shown_annotations
from hyperpar.formats.huggingface.shards import Shards
from hyperpar.formats.huggingface.signs import Tensors, size_signs
from hyperpar.formats.huggingface.ties import names_to_drop, ties_embeddings
from hyperpar.formats.huggingface.warnings import Expected, export_warnings
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader, without_guessed_ties
from hyperpar.metadata import Metadata, renamed
from hyperpar.state.names import some_names


class _Configured(NamedTuple):
    assets: dict[str, bytes]
    notes: list[str]
    is_given_config: bool
    """Whether the given config is among the assets, rather than the recorded one."""


def plan_model(request: ExportRequest) -> ExportPlan:
    """A training state's one model gets the files that transformers reads, and its other tensors go in a folder."""
    reader = request.reader
    stored = reader.metadata
    expected = _expected(request)
    key = _model_key(stored, expected if request.like is not None else None)
    # Plain values are among these names, so that the model's record of its class stays with it.
    prefix = f"{key}." if key else ""
    model = renamed(stored, {name.removeprefix(prefix): name for name in stored.names if name.startswith(prefix)})

    assets, notes, is_given_config = _with_configs(request.assets, model)
    config = parse_config(assets.get(CONFIG)) or {}
    notes += export_warnings(model, assets, expected if is_given_config else None)
    names = names_within(stored, key)
    if request.like is not None and expected is not None:
        names = _with_expected_prefix(names, model, expected.tensors, config)

    weights = RenamedReader(reader, names)
    header = shown_annotations(stored) | ({MODEL_KEY_NOTE: key} if key else {})
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    dropped = names_to_drop(weights.metadata, ties_embeddings(config))
    parts = [Shards(weights, stem, header, dropped, request.shard_bytes)]
    rest = {name: name for name in stored.tensors if not name.startswith(prefix) and name not in stored.guessed_ties}
    if rest:
        parts.append(Shards(RenamedReader(reader, rest), f"{REST_FOLDER}/tensors", max_bytes=request.shard_bytes))
        notes.append(
            f"transformers will open {key}. The other tensors are in {REST_FOLDER}/, which only hyperpar reads; "
            f"--select {key} leaves them out"
        )

    def write(path: Path) -> None:
        for part in parts:
            part.write(path)

    return ExportPlan(
        tensors={**without_guessed_ties(weights).metadata.tensors, **{name: stored.tensors[name] for name in rest}},
        carried={name: new_name for new_name, name in (*names.items(), *rest.items())},
        write=write,
        assets=assets,
        notes=notes,
    )


def plan_tensors(request: ExportRequest) -> ExportPlan:
    """Every tensor under the checkpoint's own name, where transformers is not going to read them."""
    stored = request.reader.metadata
    dropped = names_to_drop(stored, drops_output_layers=True)
    return ExportPlan(
        tensors=without_guessed_ties(request.reader).metadata.tensors,
        carried={name: name for name in stored.tensors},
        write=Shards(request.reader, "model", shown_annotations(stored), dropped, request.shard_bytes).write,
        assets=request.assets,
    )


def published_view(reader: Reader) -> Reader:
    """A checkpoint as `from_pretrained` sees it, if it can be seen so."""
    views = (reader, *reader.other_views())
    return next((view for view in views if view.metadata.format == "hf"), reader)


def _expected(request: ExportRequest) -> Expected | None:
    metadata = request.base if request.like is None else published_view(request.like).metadata
    if metadata is None:
        return None
    weights = weights_of(metadata)
    names = names_within(metadata, only_model_key(metadata) or "")
    return Expected(metadata.location, {name: weights[stored] for name, stored in names.items() if stored in weights})


def _model_key(stored: Metadata, like: Expected | None) -> str:
    """Where the model is. It is empty if the whole checkpoint is to be taken for the model."""
    key = only_model_key(stored)
    if key is None and like is not None:
        key = enclosing_key(weights_of(stored), like.tensors)
    return key or ""


def _with_configs(given: Mapping[str, bytes], model: Metadata) -> _Configured:
    """The assets, with the configs that the save recorded where they lack one or it cannot be this model's."""
    # Beside an adapter's config, transformers would look for the adapter.
    assets = {name: data for name, data in given.items() if name.rpartition("/")[2] != ADAPTER_CONFIG}
    assets |= {name: as_plain_utf8(assets[name]) for name in (CONFIG, GENERATION_CONFIG) if name in assets}
    recorded = model.configs.get("", {})
    notes = []
    if GENERATION_CONFIG in recorded:
        assets.setdefault(GENERATION_CONFIG, recorded[GENERATION_CONFIG].encode())
        changed = generation_differences(assets[GENERATION_CONFIG], recorded[GENERATION_CONFIG])
        notes += _on_differences(GENERATION_CONFIG, changed)
    saved = parse_config(recorded.get(CONFIG))
    if saved is None:
        return _Configured(assets, notes, is_given_config=True)

    if CONFIG in assets:
        config = parse_config(assets[CONFIG]) or {}
        misfits = list(size_signs(model.tensors, config))
        if not misfits or any(size_signs(model.tensors, saved)):
            notes += _on_differences(CONFIG, differences(config, saved))
            return _Configured(assets, notes, is_given_config=True)
        notes.append(f"{CONFIG} is that of the model that was saved, since in the given one, {'; '.join(misfits)}")
    assets[CONFIG] = with_dtype_of(recorded[CONFIG].encode(), model.tensors.values())
    return _Configured(assets, notes, is_given_config=False)


def _on_differences(file: str, changed: list[str]) -> list[str]:
    remedy = "to keep the saved one, pass --assets with a directory that has only the tokenizer"
    return [f"warning: {file} differs from the saved model's in {some_names(changed)}; {remedy}"] if changed else []


def _with_expected_prefix(names: dict[str, str], model: Metadata, expected: Tensors, config: Config) -> dict[str, str]:
    """Adds or drops the base model's prefix, if no other name differs."""
    change = best_prefix(names, expected)
    dropped = names_to_drop(model, ties_embeddings(config))
    new_names = {name: name if name in expected else change.apply(name) for name in names}  # a head has no prefix
    changed = {new_names[name]: stored for name, stored in names.items()}
    is_all_known = all(new_names[name] in expected for name in names if name not in dropped)
    return changed if is_all_known and len(changed) == len(names) else names
