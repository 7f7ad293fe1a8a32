"""Finds the newest checkpoint of a run that is whole, or else where to start."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from hyperpar.checkpoint.aliasing import mounted
from hyperpar.checkpoint.loading.load import LoadOptions
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.locate import open_source
from hyperpar.checkpoint.names import NameFilter, match_unwrapped
from hyperpar.checkpoint.naming import LATEST_POINTER
from hyperpar.checkpoint.run.steps import Steps
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.containers import expand_builtin
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.errors import DamagedError, InvalidValueError, bullet_list
from hyperpar.platform.collectives import Collectives
from hyperpar.rules import RulesLike, as_rules
from hyperpar.rules.mapping import map_state

State = TypeVar("State")
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class StartingPoint:
    """Where a run starts while it has no checkpoint of its own. These options never apply after a crash."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    everything: bool = False
    """Restore the whole state and the step, rather than the weights alone."""
    weights: str = "model"
    """The key of the weights in the state."""
    strict: bool = True
    ignore: Iterable[str] = ()
    rules: RulesLike = None


@dataclass(frozen=True)
class Resumed(Generic[State]):
    step: int | None
    """None on a fresh start, and on a start from weights alone."""
    state: State
    report: LoadReport
    path: str | None = None
    """What was loaded, if anything."""


def resume_newest(
    ranks: Collectives, steps: Steps, state: State, options: LoadOptions, damaged: set[int]
) -> Resumed[State] | None:
    """None if nothing was ever saved. Adds the steps that it passes over to `damaged`."""
    listing = ranks.gather_from(lambda: msgspec.msgpack.encode(_survey(steps) if ranks.rank == 0 else None))[0]
    saved, has_pointer = msgspec.msgpack.decode(listing)
    faults: list[str] = []
    overwritten = False
    for step in saved:
        try:
            load = steps.begin_load(ranks, ranks.together(partial(steps.open, step)), state, options)
            is_second_read, overwritten = overwritten, True
            loaded, report = load.run()
        except DamagedError as error:
            damaged.add(step)
            faults.append(f"step {step}: {error}")
            if ranks.rank == 0:
                _log.warning("PASSING OVER the damaged checkpoint %s: %s", steps.path(step), error)
            continue
        if is_second_read:
            ranks.together(partial(_refuse_leftovers, report, steps.path(step)))
        notes = (*(f"passed over {fault}" for fault in faults), *report.notes)
        return Resumed(step, loaded, replace(report, notes=notes), steps.path(step))
    if faults or has_pointer:
        raise DamagedError(
            f"{steps.storage.location} has had checkpoints, but none is whole:"
            f"{bullet_list(faults or [f'{LATEST_POINTER} is there, but the step it was written for is not'])}\n"
            "Restore one from a copy, or start afresh in another directory"
        )
    return None


def start_from(ranks: Collectives, steps: Steps, start: StartingPoint, state: State) -> Resumed[State]:
    source = ranks.together(lambda: open_source(start.path))
    options = LoadOptions(start.strict, NameFilter(start.ignore), rules=as_rules(start.rules))
    if start.everything:
        loaded, report = steps.begin_load(ranks, source, state, options).run()
        return Resumed(source.step, loaded, report, source.location)
    branch = expand_builtin(state)
    if branch is None or start.weights not in branch.children:
        found = f"the keys {list(branch.children)}" if branch else f"a {type(state).__name__}"
        raise InvalidValueError(
            f"a start from weights alone expects them under {start.weights!r} in the state, found {found}; "
            "say where they are with StartingPoint(path, weights=...), or pass everything=True"
        )
    options = replace(options, ignore=_Outside(start.weights, options.ignore))
    wanted = {start.weights: branch.children[start.weights]}
    if b"bare" in ranks.gather_from(lambda: b"bare" if _holds_bare(source, start.weights, wanted, options) else b""):
        source = mounted(source, start.weights)
    weights, report = steps.begin_load(ranks, source, wanted, options).run()
    return Resumed(None, _with(state, branch.rebuild({**branch.children, **weights}), weights), report, source.location)


def _holds_bare(source: Source, key: str, state: Any, options: LoadOptions) -> bool:
    """Whether the source is a model's weights alone, as a published one is. Its own names may start with `key` too."""
    flat = FlatState()
    flat.flatten(state)
    names = [leaf.name for leaf in map_state(flat, options.rules)[0]]
    bare = [name.removeprefix(f"{key}.") for name in names]
    return len(match_unwrapped(bare, source.tensors)) > len(match_unwrapped(names, source.tensors))


class _Outside(NameFilter):
    def __init__(self, key: str, others: NameFilter) -> None:
        super().__init__(others.patterns)
        self._prefix = f"{key}."

    def __call__(self, name: str) -> bool:
        return not f"{name}.".startswith(self._prefix) or super().__call__(name)


def _with(state: Any, rebuilt: Any, weights: Mapping[str, Any]) -> Any:
    """The caller's own container, if the weights were loaded in place."""
    unchanged = isinstance(state, Mapping) and all(state[key] is value for key, value in weights.items())
    return state if unchanged else rebuilt


def _survey(steps: Steps) -> tuple[list[int], bool]:
    steps.check_is_run()
    saved = steps.saved()
    for step in steps.begun():
        if step > max(saved, default=-1):
            _log.warning("passing over %s, whose save did not finish", steps.path(step))
    return saved, steps.has_pointer()


def _refuse_leftovers(report: LoadReport, path: str) -> None:
    if report.missing:
        raise DamagedError(
            f"{path} lacks names that may now hold data from the damaged checkpoint after it:"
            f"{bullet_list(report.missing)}\nMove the damaged checkpoint away, and start again"
        )
