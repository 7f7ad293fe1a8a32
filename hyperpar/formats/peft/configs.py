"""Finds an adapter's config, and checks it against the adapter's weights. Nothing in those says what alpha was."""

import json
import re
from collections.abc import Iterator, Mapping

from hyperpar.errors import DamagedError, MismatchError, NotFoundError
from hyperpar.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from hyperpar.formats.huggingface.configs import Config, differences, parse_config
from hyperpar.formats.peft.names import DEFAULT_ADAPTER, is_adapter_tensor, is_magnitude
from hyperpar.metadata import StoredTensor
from hyperpar.state.names import some_names

BASE_KEY = "base_model_name_or_path"

_REMEDY = (
    "In the program that trained it, call model.peft_config[{adapter!r}].save_pretrained({folder!r}), and then pass "
    "--assets DIR"
)
_DOWN_PROJECTION = re.compile(r"(?P<module>.*)\.lora_(A\.weight|embedding_A)")
_DEFAULT_RANK = 8


def config_path(adapter: str) -> str:
    return ADAPTER_CONFIG if adapter == DEFAULT_ADAPTER else f"{adapter}/{ADAPTER_CONFIG}"


def find_config(
    adapter: str, recorded: Mapping[str, str], assets: Mapping[str, bytes], is_only: bool
) -> tuple[Config, list[str]]:
    """The config that the save recorded, or else the one among the assets, and any notes.

    Args:
        adapter: The adapter's name.
        recorded: The model's configs, as the save recorded them.
        assets: The files that are carried along.
        is_only: Whether there is no other adapter, so that the config at the top can only be this one's.
    """
    path = config_path(adapter)
    given_path = ADAPTER_CONFIG if is_only and path not in assets else path
    given = parse_config(assets.get(given_path))
    saved = parse_config(recorded.get(path))
    if saved is not None:
        changed = [] if given is None else differences(given, saved)
        note = f"{path} is that of the model that was saved; the given one differs in {some_names(changed)}"
        return saved, [note] if changed else []
    if given_path not in assets:
        raise NotFoundError(
            f"an adapter needs its {path}, since the weights do not say what alpha was, and neither the checkpoint nor "
            f"its assets have one. {_remedy(adapter)}"
        )
    if given is None or not isinstance(given.get("peft_type"), str):
        raise DamagedError(f"{given_path} is damaged: {_damage(assets[given_path])}. {_remedy(adapter)}")
    return given, []


def vocabulary_of(assets: Mapping[str, bytes]) -> int | None:
    """The base model's number of tokens, if its config is among the assets."""
    config = parse_config(assets.get(CONFIG)) or {}
    text_config = config.get("text_config")
    size = (text_config if isinstance(text_config, dict) else config).get("vocab_size")
    return size if type(size) is int else None


def check_fits(adapter: str, config: Config, tensors: Mapping[str, StoredTensor]) -> None:
    """Raises a `MismatchError` if a LoRA config cannot be that of these tensors, which have their file's names."""
    problem = next(_problems(config, tensors), None) if config.get("peft_type") == "LORA" else None
    if problem is not None:
        raise MismatchError(f"{config_path(adapter)} does not fit the adapter: {problem}. {_remedy(adapter)}")


def _problems(config: Config, tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
    modules = {match["module"]: tensors[match[0]] for match in map(_DOWN_PROJECTION.fullmatch, tensors) if match}
    if not modules and any(map(is_adapter_tensor, tensors)):
        yield "it is LoRA's, but no tensor is a lora_A"
    has_magnitudes = any(map(is_magnitude, tensors))
    if modules and bool(config.get("use_dora")) != has_magnitudes:
        yield f"use_dora is {bool(config.get('use_dora'))}, but there are {'' if has_magnitudes else 'no '}magnitudes"
    if config.get("target_parameters"):  # then one tensor holds every expert's rows
        return

    # A pattern is a regular expression from a file, which is not run. So a module may have any of these ranks.
    patterns = config.get("rank_pattern")
    ranks = [config.get("r", _DEFAULT_RANK), *(patterns.values() if isinstance(patterns, dict) else ())]
    targets = config.get("target_modules")
    for module, tensor in modules.items():
        if tensor.shape[:1] and tensor.shape[0] not in ranks:
            yield f"r is {ranks[0]!r:.20}, but {module} has the rank {tensor.shape[0]}"
        # An attention layer's adapter, and a tied layer's, bring others with them.
        is_implied = ".base_layer." in module or config.get("ensure_weight_tying")
        if isinstance(targets, list) and not is_implied and not any(module.endswith(f".{own}") for own in targets):
            yield f"its target_modules leave out {module}"


def _damage(data: bytes) -> str:
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        return f"it is not valid JSON ({error})"
    return "expected a JSON object with a peft_type"


def _remedy(adapter: str) -> str:
    return _REMEDY.format(adapter=adapter, folder="DIR" if adapter == DEFAULT_ADAPTER else f"DIR/{adapter}")
