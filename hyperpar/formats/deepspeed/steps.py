"""Finds the steps in a directory that was given to DeepSpeed's `save_checkpoint`. Each is a tag."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.deepspeed.reading import TRAINER_STATE, open_tag
from hyperpar.formats.deepspeed.tag_files import POINTER, POINTERS, SCRIPTS, TagFiles, pointed_at
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import parse_step_name
from hyperpar.state.names import some_names
from hyperpar.storage import Storage

_DEFAULT_TAG = re.compile(r"global_step(\d{1,18})(_universal)?", re.ASCII)
_NUMBER = re.compile(r"\d{1,18}", re.ASCII)


def find_deepspeed_steps(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    """DeepSpeed moves `latest` once all the ranks have saved, so a later tag counts as unfinished."""
    default_tags = _default_tags(names)
    has_signs = any(name in names for name in (*POINTERS, *SCRIPTS))
    if TRAINER_STATE in names or not (default_tags or has_signs):
        return []

    pointers = {pointer: pointed_at(storage, names, pointer) for pointer in POINTERS}
    pointed = [tag for tag in pointers.values() if tag is not None]
    steps = _steps(storage, names, pointed, default_tags, has_signs)
    finished = [steps[tag] for tag in pointed if tag in steps]
    last_step = max(finished) if pointers[POINTER] in steps else None
    later = [tag for tag, step in steps.items() if last_step is not None and step > last_step]
    notes = [f"{some_names(later)}: passed over, since `{POINTER}` names an earlier step"] if later else []

    tags_by_step: dict[int, list[str]] = {}
    for tag in sorted(steps, key=lambda tag: pointed.index(tag) if tag in pointed else len(pointed)):
        if tag not in later:
            tags_by_step.setdefault(steps[tag], []).append(tag)
    return [FoundStep(step, tags[0], partial(_open, storage, step, tags, notes)) for step, tags in tags_by_step.items()]


def _default_tags(names: Sequence[str]) -> dict[str, int]:
    return {match[0]: int(match[1]) for match in map(_DEFAULT_TAG.fullmatch, names) if match is not None}


def _steps(
    storage: Storage, names: Sequence[str], pointed: Sequence[str], default_tags: dict[str, int], has_signs: bool
) -> dict[str, int]:
    """Each tag's step. A tag of the user's choice may be any name, so its model file has to tell."""
    # Other tools may have a `global_step10` too. Beside DeepSpeed's pointer, it is DeepSpeed's even if it is gone.
    steps = _default_tags(pointed)
    is_sure = bool(steps) or SCRIPTS[0] in names
    steps |= {tag: step for tag, step in default_tags.items() if is_sure or TagFiles.within(storage, tag).is_checkpoint}

    unreadable = []
    for name in dict.fromkeys([*pointed, *_other_entries(names)] if has_signs else ()):
        if name in steps:
            continue
        tag = TagFiles.within(storage, name)
        step = _stored_step(tag)
        if step is not None:
            steps[name] = step
        elif name in pointed and (tag.is_checkpoint or SCRIPTS[0] in names):
            unreadable.append(name)
    # It was finished, and so a resume must not pass over it in silence.
    for name in unreadable:
        numbers = _NUMBER.findall(name)
        steps[name] = max(int(numbers[-1]) if numbers else 0, max(steps.values(), default=-1) + 1)
    return steps


def _other_entries(names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if name not in (*POINTERS, *SCRIPTS) and not name.startswith(".") and parse_step_name(name) is None:
            yield name


def _stored_step(tag: TagFiles) -> int | None:
    if not tag.model_files:
        return None
    with suppress(DamagedError, UnsupportedFormatError):
        state = tag.parse(tag.model_files[0].name)
        step = state.get("global_steps") if isinstance(state, dict) else None
        if type(step) is int and step >= 0:
            return step
    return None


def _open(storage: Storage, step: int, tags: Sequence[str], notes: Sequence[str]) -> Reader:
    """Several tags may have one step, as a checkpoint and its universal form do. The first that opens is used."""
    errors: list[DamagedError | UnsupportedFormatError] = []
    for name in tags:
        tag = TagFiles.within(storage, name)
        try:
            if not tag.is_checkpoint:
                raise DamagedError(f"{tag.storage.location} has none of DeepSpeed's files; restore it from a copy")
            passed_over = [f"passed over {tags[0]} for {name}: {errors[0]}"] if errors else []
            return _with_step(open_tag(tag, needs_optimizer=True, notes=[*notes, *passed_over]).main_view, step)
        except (DamagedError, UnsupportedFormatError) as error:
            errors.append(error)
    raise errors[0]


def _with_step(reader: Reader, step: int) -> Reader:
    """A program may number its tags by a count of its own."""
    metadata = reader.metadata
    if metadata.step != step:
        note = f"its name says that it is step {step}, and DeepSpeed's own count, shown as `step`, is {metadata.step}"
        reader.metadata = replace(metadata, notes=(*metadata.notes, note))
    return reader
