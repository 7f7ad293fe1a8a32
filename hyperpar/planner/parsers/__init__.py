"""Reads a training config, in whichever format a parser recognises."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.hooks.plugins import declared
from hyperpar.planner.parsers import huggingface, maxtext, megatron, mindformers, mindspeed, torchtitan
from hyperpar.planner.parsers.documents import Config, Parser, Section, parse_json, parse_yaml
from hyperpar.planner.parsers.shell import flags_of, has_unread_words, script_words
from hyperpar.text_files import parse_toml, read_text

BUILT_IN = [
    Parser("MindFormers", mindformers.recognises, mindformers.parse),
    Parser("torchtitan", torchtitan.recognises, torchtitan.parse),
    Parser("MaxText", maxtext.recognises, maxtext.parse),
    Parser("Megatron flags", megatron.recognises, megatron.parse),
    Parser("Hugging Face", huggingface.recognises, huggingface.parse),
    Parser("MindSpeed-MM", mindspeed.recognises, mindspeed.parse),
]


def read_config(
    path: str | os.PathLike[str],
    *,
    launch: str | os.PathLike[str] | None = None,
    launch_flags: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Reads a model, and what the file says of its run. A directory stands for its `config.json`.

    Args:
        launch: A script whose Megatron flags complete the file. It is read, never run.
        launch_flags: More such flags.
        overrides: Values to put into the file, by dotted key.
    """
    overrides = overrides or {}
    config, idle = _read(path, launch, launch_flags, overrides), []
    for key in overrides:
        with suppress(InvalidValueError):
            if config == _read(path, launch, launch_flags, {own: overrides[own] for own in overrides if own != key}):
                idle.append(f"setting {key} changes nothing; check its spelling against the file's keys")
    return replace(config, notes=(*config.notes, *idle))


def _read(
    path: str | os.PathLike[str],
    launch: str | os.PathLike[str] | None,
    launch_flags: Sequence[str],
    overrides: Mapping[str, Any],
) -> Config:
    file, notes = os.path.join(path, "config.json") if os.path.isdir(path) else os.fspath(path), list[str]()
    values = _document(file, notes)
    flags = _script_flags(read_text(launch), str(launch), notes) if launch is not None else {}
    flags |= flags_of(launch_flags)
    if isinstance(model_file := values.get("mm-model"), str) and "num-layers" not in values:
        file, flags = _beside(file, model_file), values | flags
        values = _document(file, notes)
    for key, value in overrides.items():
        _put(flags if key in flags and key not in values else values, key, value, file)
    top, script = Section(values, file), Section(flags, str(launch or path))
    parsers = declared("hyperpar_parsers", Parser)
    parser = next((parser for parser in parsers if parser.recognises(top)), None)
    if parser is None:
        raise InvalidValueError(
            f"{file} is in none of the known formats: {', '.join(parser.name for parser in parsers)}"
        )
    config = parser.parse(top, script)
    settings = dict(config.settings)
    for key, value in megatron.settings(script, config.model).items() if flags else ():
        if key in ("tp", "pp", "cp", "ep") and settings.get(key) not in (None, value) and value is not None:
            raise InvalidValueError(f"{file} has {key} {settings[key]}, but {script.file} has {value}; make them agree")
        settings[key] = settings.get(key) if value is None else value
    stated = {key: value for key, value in settings.items() if value is not None}
    defaulted, notes = {**top.defaulted, **config.defaulted}, [*notes, *top.notes, *script.notes, *config.notes]
    return replace(config, settings=stated, defaulted=defaulted, format=parser.name, notes=tuple(dict.fromkeys(notes)))


def _script_flags(text: str, file: str, notes: list[str]) -> dict[str, Any]:
    if has_unread_words(words := script_words(text)):
        notes.append(f"{file} passes on words from outside itself; any flags among them were not read")
    return flags_of(words)


def _document(file: str, notes: list[str]) -> dict[str, Any]:
    text, suffix = read_text(file), os.path.splitext(file)[1].lower()
    body = re.sub(r"(?m)^\s*(#|//).*", "", text).lstrip()
    if suffix in (".json", ".jsonc", ".json5") or (suffix not in (".yaml", ".yml") and body.startswith(("{", "/*"))):
        values = parse_json(text, file)
    elif suffix not in (".yaml", ".yml", ".toml") and re.search(r"(?<![\w-])--[a-z]", body):
        values = _script_flags(text, file, notes)
    elif suffix == ".toml" or (suffix not in (".yaml", ".yml") and re.search(r"(?m)^\[\w", body)):
        values = parse_toml(text, file)
    else:
        values = parse_yaml(text, file)
    if not isinstance(values, dict):
        raise InvalidValueError(f"{file} is no config: expected a table of keys, found {values!r:.60}")
    return values


def _beside(script: str, named: str) -> str:
    nearby = os.path.join(os.path.dirname(script), os.path.basename(named))
    if not os.path.isfile(named) and not os.path.isfile(nearby):
        raise InvalidValueError(f"{script} trains {named}, which is not there; give that file, with --launch {script}")
    return named if os.path.isfile(named) else nearby


def _put(values: dict[str, Any], dotted: str, value: Any, file: str) -> None:
    *tables, key = dotted.split(".")
    for name in tables:
        if not isinstance(values.get(name), dict):
            raise InvalidValueError(f"cannot set {dotted}: {file} has no table {name!r}")
        values = values[name]
    values[key] = value
