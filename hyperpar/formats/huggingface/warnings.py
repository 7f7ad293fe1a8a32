"""What to tell the user of an export that `from_pretrained` will not open as the model that was saved."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hyperpar.formats.huggingface.assets import CONFIG
from hyperpar.formats.huggingface.comparing import compare, enclosing_key
from hyperpar.formats.huggingface.configs import Config, parse_config
from hyperpar.formats.huggingface.models import has_own_names, is_trainable_part, model_keys, weights_of
from hyperpar.formats.huggingface.signs import Tensors, name_signs, size_signs, wrapper_sign
from hyperpar.formats.huggingface.ties import ties_embeddings
from hyperpar.formats.run_names import MODEL
from hyperpar.formats.saved_optimizers import find_optimizers
from hyperpar.metadata import Metadata
from hyperpar.state.names import some_names

_PASS_ASSETS = "pass the --assets of the model that was saved"
_OWN_CODE = re.compile(r"(\w+)\.\w+")


class Expected(NamedTuple):
    """Weights that fit the export's config."""

    location: str
    tensors: Tensors


def export_warnings(model: Metadata, assets: Mapping[str, bytes], expected: Expected | None) -> list[str]:
    """For the tensors that go into the model's own files, under the names that they have there."""
    config = parse_config(assets.get(CONFIG))
    wrapper = wrapper_sign(model.tensors)
    found = [] if wrapper is None else [wrapper]
    found += _whole_state(model, expected)
    if not found:
        found += _misfits(model, config or {}, expected)
    if is_trainable_part(model, "") and "" in model_keys(model):
        found.append(
            "warning: the checkpoint was saved with hyperpar.Trainable, so it lacks any frozen weights, and "
            "transformers will start those at random. Load it into the whole model, and save that"
        )
    if CONFIG in assets and config is None:
        found.append(f"warning: {CONFIG} is no JSON object, so transformers cannot open the export; repair it")
    if CONFIG not in assets and "" in model_keys(model):
        found.append(f"warning: the export has no {CONFIG}, which transformers needs; pass --assets MODEL_DIR")
    return [*found, *_lacking_code(config or {}, assets)]


def _whole_state(model: Metadata, expected: Expected | None) -> Iterator[str]:
    weights = weights_of(model)
    keys = [key for key in model_keys(model) if key]
    has_optimizer = len(weights) < len(model.tensors)
    if not has_optimizer and (not keys or "" in model_keys(model)):
        return
    keys = keys or [optimizer.model_prefix.rstrip(".") for optimizer in find_optimizers(model)]
    inner = None if expected is None else enclosing_key(weights, expected.tensors)
    remedies = " or ".join(f"--select {key}" for key in dict.fromkeys(filter(None, [inner, *keys])))
    first_parts = list(dict.fromkeys(name.partition(".")[0] for name in weights))
    guess = MODEL if MODEL in first_parts or len(first_parts) != 1 else first_parts[0]
    yield (
        "warning: the export holds more than a model, under the checkpoint's own names, so transformers will find its "
        f"weights missing; pass {remedies or f'--select {guess}'}"
    )


def _misfits(model: Metadata, config: Config, expected: Expected | None) -> list[str]:
    differences = [] if expected is None else list(_differences(model, config, expected))
    if "model_type" not in config:  # so the export is for another library
        return differences
    signs = list(name_signs(model.tensors, config))
    if not differences:
        signs += [f"{sign}; {_PASS_ASSETS}" for sign in size_signs(model.tensors, config)]
    return [*differences, *(f"warning: the weights do not fit {CONFIG}: {sign}" for sign in signs)]


def _differences(model: Metadata, config: Config, expected: Expected) -> Iterator[str]:
    found = compare(model.tensors, expected.tensors, is_tied=ties_embeddings(config))
    misfit = f"warning: the weights do not fit {CONFIG} as those in {expected.location} do"
    if found.reshaped:
        yield f"{misfit}: {some_names(found.reshaped)}; pass rules that give those shapes, or {_PASS_ASSETS}"
    # transformers opens the names that its model has in memory, although it may publish others.
    if not found.missing or (found.unknown and has_own_names(model, "")):
        return
    key = enclosing_key(model.tensors, expected.tensors)
    if found.may_be_renamed and key is None:
        yield (
            f"warning: the export has {some_names(found.unknown)}, where {expected.location} has "
            f"{some_names(found.missing)}. If those names are from the state_dict() of a model of transformers, it "
            "opens them, and --rules auto gives the published ones. If not, pass rules that give the others, or "
            "transformers will start those weights at random"
        )
    else:
        remedy = f"pass --select {key}" if key else _PASS_ASSETS
        instead = f", and has {some_names(found.unknown)}" if found.unknown else ""
        yield (
            f"{misfit}: the export lacks {some_names(found.missing)}{instead}. transformers starts missing weights at "
            f"random, so {remedy}"
        )


def _lacking_code(config: Config, assets: Mapping[str, bytes]) -> Iterator[str]:
    """A class that is in another repository has `--` in its name."""
    classes = config.get("auto_map")
    names = [name for name in classes.values() if isinstance(name, str)] if isinstance(classes, dict) else []
    files = {f"{match[1]}.py" for match in map(_OWN_CODE.fullmatch, names) if match}
    if lacking := sorted(files - assets.keys()):
        yield f"warning: {CONFIG} refers to {', '.join(lacking)}, which the export lacks; pass --assets MODEL_DIR"
