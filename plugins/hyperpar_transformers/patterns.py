"""Turns the steps of single tensors into a few rules.

Each rule is the most general form of one step that does, to every tensor that it matches, just what is next for that
tensor. So a pattern can never catch a name that it was not meant for.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from hyperpar.checkpoint.rules import Cast, Fuse, Offset, Rename, Rule, Split, Unstack
from hyperpar.errors import InvalidValueError
from hyperpar_transformers.pairings import INDEX
from hyperpar_transformers.steps import Step, Tensor, renamed

_CAPTURES = ("{i}", "{j}", "{k}")
_INDEX_CAPTURE = "{n}"
_INDEX_MARKER = re.compile(f"{re.escape(INDEX)}+")
_OTHER_CAPTURE = re.compile(r"\{(?!n\})\w+\}")
_DETOUR = "renamed."
_COVER_WHOLE_MODULES = (Rename, Split, Fuse, Cast)
# A pattern cannot spell these, but a state's key may have them.
_UNSPELLABLE = re.compile(r"[{}^$\\*]+|^\s+|\s+(?=\.$)")

_Parts = list[str]


class _Form(NamedTuple):
    """A step's names, with captures for some numbers, and without an ending that they all share."""

    sources: list[_Parts]
    targets: list[_Parts]
    is_whole: bool


def rules_for(tensors: Sequence[Tensor], prefix: str) -> list[Rule]:
    """Takes all the tensors under a prefix, with or without steps.

    Raises:
        InvalidValueError: If two would end with the same name.
    """
    current = {tensor.name: tensor for tensor in tensors}
    rules = []
    while ready := _ready_steps(current):
        # Unstacking makes many names, which every later rule would have to look at.
        early = [step for step in ready if step.kind is not Unstack]
        new_rules = _take(early, current, prefix) or _take(ready, current, prefix)
        if not new_rules:
            _make_detours(ready, prefix)
        rules += new_rules
    return rules


def move(prefix: str, shorter_prefix: str) -> Rule:
    """The rule that takes everything under a prefix to one that it begins with."""
    return Rename(f"^{_spelled(prefix)}".removesuffix("."), _spelled(shorter_prefix).removesuffix("."))


def _ready_steps(current: dict[str, Tensor]) -> list[Step]:
    """In the model's order, but with the last layer first, whose number is the least likely to be another's too."""
    steps = dict.fromkeys(tensor.next_step for tensor in current.values() if tensor.next_step is not None)
    alike: dict[str, list[Step]] = {}
    for step in steps:
        if all(current.get(tensor.name) is tensor for tensor in step.inputs):
            alike.setdefault(re.sub(r"\d+", "", step.inputs[0].name), []).append(step)
    return [step for own in alike.values() for step in reversed(own)]


def _take(steps: Sequence[Step], current: dict[str, Tensor], prefix: str) -> list[Rule]:
    """Takes each step whose new names are free, and updates `current`."""
    rules = []
    for step in steps:
        if current.get(step.inputs[0].name) is not step.inputs[0]:
            continue  # an earlier rule covered it
        for form in _forms(step, may_be_empty=bool(prefix)):
            covered = _covered_steps(form, step, current)
            if covered:
                rules.append(_rule(form, step, _spelled(prefix)))
                for tensor in (tensor for own in covered for tensor in own.inputs):
                    del current[tensor.name]
                current.update((tensor.name, tensor) for own in covered for tensor in own.outputs)
                break
    return rules


def _make_detours(blocked: Sequence[Step], prefix: str) -> None:
    """Tensors that swap their names go by way of others."""
    direct = [step for step in blocked if not step.inputs[0].name.startswith(_DETOUR)]
    if not direct:
        name = prefix + blocked[0].outputs[0].name
        raise InvalidValueError(f"transformers would store two tensors as {name}; pass rules of your own")
    for output in (output for step in direct for output in step.outputs):
        name = output.name
        later_step = output.next_step
        output.name = _DETOUR + name
        arrived = renamed(output, name)
        arrived.next_step = later_step
        if later_step is not None:
            later_step.inputs = [arrived if tensor is output else tensor for tensor in later_step.inputs]


def _forms(step: Step, may_be_empty: bool) -> Iterator[_Form]:
    """From the most general to the step's very names."""
    names = [tensor.name.split(".") for tensor in (*step.inputs, *step.outputs)]
    shared = _shared_ending(names) if step.kind in _COVER_WHOLE_MODULES else 0
    forms_by_ending = []
    for ending in range(shared, -1, -1):
        beginnings = [parts[: len(parts) - ending] for parts in names]
        if may_be_empty or beginnings[0]:
            forms_by_ending.append((ending, beginnings))
    for capture_count in range(len(_CAPTURES), -1, -1):
        for ending, beginnings in forms_by_ending:
            positions = _shared_numbers(beginnings)
            # Before any number is spelled out, all forms are tried that capture each one.
            if capture_count == len(_CAPTURES) or capture_count < len(positions):
                general = _with_captures(beginnings, positions[:capture_count])
                yield _Form(general[: len(step.inputs)], general[len(step.inputs) :], is_whole=ending == 0)


def _shared_ending(names: Sequence[_Parts]) -> int:
    length = 0
    while all(len(parts) > length and parts[-1 - length] == names[0][-1 - length] for parts in names):
        length += 1
    return length


def _shared_numbers(names: Sequence[_Parts]) -> list[list[int]]:
    """For each number that all the names have, in the same order, its position in each."""
    shared = []
    starts = [0] * len(names)
    for number in (part for part in names[0] if part.isdigit()):
        if all(number in parts[start:] for parts, start in zip(names, starts, strict=True)):
            shared.append([parts.index(number, start) for parts, start in zip(names, starts, strict=True)])
            starts = [position + 1 for position in shared[-1]]
    return shared


def _with_captures(names: Sequence[_Parts], numbers: Sequence[Sequence[int]]) -> list[_Parts]:
    general = [list(parts) for parts in names]
    for capture, positions in zip(_CAPTURES, numbers, strict=False):
        for parts, position in zip(general, positions, strict=True):
            parts[position] = capture
    return general


def _covered_steps(form: _Form, step: Step, current: dict[str, Tensor]) -> list[Step]:
    """The steps that the form takes; none if it would do anything else, or give a name that is in use."""
    covered: dict[Step, None] = {}
    for source in form.sources:
        expression = _expression(source, form.is_whole)
        for name in filter(expression.match, current):
            own = current[name].next_step
            if own is None or (own.kind, own.options) != (step.kind, step.options):
                return []
            if not _has_form(own, form, source, name):
                return []
            covered[own] = None
    inputs = [tensor for own in covered for tensor in own.inputs]
    new_names = [tensor.name for own in covered for tensor in own.outputs]
    is_ready = all(current.get(tensor.name) is tensor for tensor in inputs)
    taken_names = current.keys() - {tensor.name for tensor in inputs}
    are_free = taken_names.isdisjoint(new_names) and len(set(new_names)) == len(new_names)
    return list(covered) if is_ready and are_free else []


def _expression(source: _Parts, is_whole: bool) -> re.Pattern[str]:
    body = r"\.".join("[^.]+" if part in _CAPTURES or INDEX in part else re.escape(part) for part in source)
    return re.compile(body + (r"\Z" if is_whole else r"\." if source else ""))


def _has_form(step: Step, form: _Form, source: _Parts, name: str) -> bool:
    """`name` is that of one of the step's inputs, and matches `source`."""
    parts = name.split(".")
    captured = {capture: part for capture, part in zip(source, parts, strict=False) if capture in _CAPTURES}
    ending = parts[len(source) :]
    expected = [[captured.get(part, part) for part in own] + ending for own in (*form.sources, *form.targets)]
    return expected == [tensor.name.split(".") for tensor in (*step.inputs, *step.outputs)]


def _rule(form: _Form, step: Step, prefix: str) -> Rule:
    def text(parts: _Parts) -> str:
        whole = (prefix + _INDEX_MARKER.sub(_INDEX_CAPTURE, ".".join(parts))).removesuffix(".")
        return _OTHER_CAPTURE.sub("*", whole) if step.kind is Offset else whole  # which allows only one capture

    patterns = tuple(f"^{text(parts)}{'$' if form.is_whole else ''}" for parts in form.sources)
    names = tuple(map(text, form.targets))
    arguments: dict[type[Rule], tuple[Any, ...]] = {
        Rename: (patterns[0], names[0]),
        Unstack: (patterns[0], names[0]),
        Split: (patterns[0], names),
        Fuse: (patterns, names[0]),
    }
    return step.kind(*arguments.get(step.kind, patterns), **step.options)


def _spelled(prefix: str) -> str:
    numbers = count()
    return _UNSPELLABLE.sub(lambda _: f"{{key{next(numbers)}}}", prefix)
