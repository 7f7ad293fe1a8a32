"""Gives each `PerRank` its own rank's record, or what its rule for a changed world size says."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hyperpar.checkpoint.loading.matching import Matching
from hyperpar.checkpoint.loading.reading import read_leaves
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.containers import refill
from hyperpar.checkpoint.state.per_rank import PerRank
from hyperpar.checkpoint.state.records import Holder, Record, pack_record, read_record
from hyperpar.checkpoint.state.template import Template
from hyperpar.errors import MismatchError


class RecordLoad:
    """A small load of its own, with a record as its source."""

    def __init__(self, record: Record, value: Any) -> None:
        self._record, self._template = record, Template(record, adopt_shapes=True)
        self._template.flatten(Holder(value))
        self._matching = matching = Matching(self._template, record, NameFilter())
        unused = [name for name in (*record.tensors, *record.values) if name not in matching.used]
        self.problems = [
            *matching.problems,
            *(f"{name}: missing from the checkpoint" for name in matching.missing),
            *(f"{name}: stored, but unused by the state" for name in unused),
        ]

    def read(self) -> Callable[[], Any]:
        """Fills the tensors, and returns the step that finishes the value."""
        leaves = read_leaves(self._template, self._matching, self._record)
        return lambda: self._template.rebuild(leaves).value


class RecordLoads:
    """Adds what it finds to `matching`."""

    def __init__(self, template: Template, source: Source, matching: Matching, rank: int, world_size: int) -> None:
        self._per_rank, self._source, self._rank, self._world_size = template.per_rank, source, rank, world_size
        self._loads: dict[str, RecordLoad] = {}
        for name, per_rank in template.per_rank.items():
            if name in matching.ignored:
                continue
            if name not in source.tensors and name not in source.values and not template.has_leaves_under(name):
                matching.missing.append(name)
                continue
            matching.used.add(name)
            try:
                self._match(name, per_rank, matching)
            except MismatchError as error:
                matching.problems.append(f"{name}: {error}")

    def read(self) -> dict[str, Callable[[], PerRank]]:
        return {name: partial(_finish, self._per_rank[name], load.read()) for name, load in self._loads.items()}

    def _match(self, name: str, per_rank: PerRank, matching: Matching) -> None:
        if name not in self._source.per_rank:
            raise MismatchError("the state has a PerRank, but the checkpoint has one value for all ranks; unwrap it")
        saved_size, rule = len(self._source.per_rank[name]), per_rank.resize
        resized = saved_size != self._world_size
        if resized and rule == "error":
            raise MismatchError(
                f"it was saved for each of {saved_size} ranks, and there are now {self._world_size}; say what should "
                "happen with PerRank(value, resize='keep' or 'reset' or a function)"
            )
        if resized:
            applied = "its function" if callable(rule) else repr(rule)
            matching.notes.append(f"{name}: resized from {saved_size} to {self._world_size} ranks by {applied}")
        record: Record | None
        if resized and callable(rule):
            value = rule(saved_values(self._source, name), self._rank, self._world_size)
            record = Record(pack_record(name, value), f"the result of {name}'s resize function")
        else:
            record = None if resized and rule == "reset" else read_record(self._source, name, self._rank)
        if record is not None:
            self._loads[name] = load = RecordLoad(record, per_rank.value)
            matching.problems += [f"{name}.{problem}" for problem in load.problems]
            matching.value_sources[name] = (name,)
        elif not resized:
            matching.missing.append(name)


def saved_values(source: Source, name: str) -> list[Any]:
    """Each rank's value as plain containers and NumPy arrays; None for a rank that had none."""
    values = []
    for rank in range(len(source.per_rank[name])):
        record = read_record(source, name, rank)
        if record is not None:
            for origin in record.origins.values():
                origin.platform = None
        values.append(None if record is None else RecordLoad(record, None).read()())
    return values


def _finish(per_rank: PerRank, build: Callable[[], Any]) -> PerRank:
    per_rank.value = refill(per_rank.value, build(), set())
    return per_rank
