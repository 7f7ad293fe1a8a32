"""The steps of one load, which every rank takes together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from hyperpar.checkpoint.collection import collection_paused
from hyperpar.checkpoint.loading.dialects import Dialects
from hyperpar.checkpoint.loading.matching import Matching
from hyperpar.checkpoint.loading.reading import read_leaves
from hyperpar.checkpoint.loading.records import RecordLoads
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.loading.translation import as_seen_by
from hyperpar.checkpoint.names import NameFilter, suggestion
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.template import Template
from hyperpar.errors import MismatchError, bullet_list
from hyperpar.platform.collectives import Collectives, digest
from hyperpar.platform.lifecycle import slow_work
from hyperpar.rules import Rules, idle_rule_notes

_SUGGESTED_NAMES = 10


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    ignore: NameFilter = field(default_factory=NameFilter)
    rules: Rules = ()
    merge: bool = True
    """False where each rank reads its own part of a source that holds ranks' parts."""


class _Findings(msgspec.Struct, array_like=True):
    used: bytes
    """A bit for each stored name."""
    missing: list[str]
    problems: list[str]
    ignored: list[str]
    """The stored names of ignored leaves, where rules make them differ."""
    usage: dict[str, bool]
    wanted: dict[str, tuple[str, ...]]
    """The stored names of missing leaves, where rules make them differ."""


class Load:
    """Creating one is collective. It checks everything that can be checked without changing the state."""

    @slow_work()
    @collection_paused()
    def __init__(self, ranks: Collectives, open_source: Callable[[], Source], state: Any, options: LoadOptions) -> None:
        self._ranks, self._options = ranks, options
        findings, messages = ranks.exchange(lambda: self._match(open_source(), state))
        digests, fingerprints = zip(*map(msgspec.msgpack.decode, messages), strict=True)
        if len(set(fingerprints)) > 1:
            raise MismatchError(
                f"the ranks opened different checkpoints (this one: {self._source.location}); "
                "give them all the same path, on storage that they share"
            )
        distinct = dict.fromkeys(ranks.share(findings, list(digests)))
        self._judge([msgspec.msgpack.decode(message, type=_Findings) for message in distinct])

    @slow_work()
    @collection_paused()
    def run(self) -> tuple[Any, LoadReport]:
        # Objects take in what was read only when every rank's data has passed its checksums.
        leaves = self._ranks.together(self._read)
        return self._ranks.together(lambda: self._template.rebuild(leaves)), self._report()

    def _match(self, source: Source, state: Any) -> tuple[bytes, bytes]:
        source.check_files(self._ranks.rank, self._ranks.size)
        if self._options.merge:
            source = source.merged(self._options.rules, self._options.ignore)
        self._source, self._stored_names = source, [*source.tensors, *source.values]
        dialects = Dialects(source, state, self._options.rules, self._options.ignore)
        self._read_from = source = dialects.source
        translated = as_seen_by(state, source, self._options.rules)
        self._template = template = Template(translated, ignore=self._options.ignore)
        template.plain_optimizers = dialects.as_stored
        template.flatten(state)
        self._matching = matching = Matching(template, source, self._options.ignore, self._options.rules)
        used = set(matching.used)  # records go by the state's names, not the stored ones
        self._records = RecordLoads(template, translated, matching, self._ranks.rank, self._ranks.size)
        for name in template.per_rank.keys() - matching.ignored:
            used.update(matching.stored_names(name))
            if name in matching.value_sources:
                matching.value_sources[name] = matching.stored_names(name)
        used = dialects.originals(used)
        bits = np.packbits(np.array([name in used for name in self._stored_names], bool)).tobytes()
        ignored = [stored for name in matching.ignored for stored in matching.stored_names(name) if stored != name]
        wanted = {name: stored for name in matching.missing if (stored := matching.stored_names(name)) != (name,)}
        findings = msgspec.msgpack.encode(
            _Findings(bits, matching.missing, matching.problems, ignored, matching.usage, wanted)
        )
        return findings, msgspec.msgpack.encode((digest(findings), source.fingerprint))

    def _judge(self, findings: list[_Findings]) -> None:
        source, ignore = self._source, self._options.ignore
        bits = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(found.used, np.uint8) for found in findings]))
        used = {
            source.ties.get(name, name) for name, bit in zip(self._stored_names, bits.tolist(), strict=False) if bit
        }
        ignored = {name for found in findings for name in found.ignored}
        self._unused = [
            name
            for name in self._stored_names
            if source.ties.get(name, name) not in used and not ignore(name) and name not in ignored
        ]
        self._rule_notes = idle_rule_notes(found.usage for found in findings)
        missing = list(dict.fromkeys(name for found in findings for name in found.missing))
        problems = list(dict.fromkeys(problem for found in findings for problem in found.problems))
        nothing_matches = bool(missing or self._unused) and not used
        if not (problems or nothing_matches or (self._options.strict and (missing or self._unused))):
            return
        heading = "no name in the state matches" if nothing_matches else "the state does not fit"
        message = f"{heading} the checkpoint {source.location}, so nothing was loaded:{bullet_list(problems)}"
        message += bullet_list(self._rule_notes)
        if (missing or self._unused) and (self._options.strict or nothing_matches):
            candidates = self._unused or self._stored_names
            wanted = {name: stored[0] for found in findings for name, stored in found.wanted.items()}
            hints = {name: f" as {stored}" for name, stored in wanted.items()}
            for name in missing[:_SUGGESTED_NAMES]:
                hints[name] = hints.get(name, "") + suggestion(wanted.get(name, name), candidates)
            message += bullet_list([f"{name}: missing from the checkpoint{hints.get(name, '')}" for name in missing])
            message += bullet_list([f"{name}: stored, but unused by the state" for name in self._unused])
            message += "\nRename with rules=, leave names out with ignore=, or load what matches with strict=False"
        raise MismatchError(message)

    def _read(self) -> dict[str, Any]:
        return read_leaves(self._template, self._matching, self._read_from) | self._records.read()

    def _report(self) -> LoadReport:
        matching, tensors = self._matching, self._template.tensors
        sources = {name: binding.stored for name, binding in matching.bindings.items()} | matching.value_sources
        sources |= {alias: sources[name] for alias, name in matching.aliases.items() if alias not in sources}
        rearranged = {name for name, binding in matching.bindings.items() if binding.arrangement}
        renamed = {name: stored for name, stored in sources.items() if stored != (name,) or name in rearranged}
        cast = {
            name: (binding.cast_from, tensors[name].dtype)
            for name, binding in matching.bindings.items()
            if binding.cast_from
        }
        return LoadReport(
            exact=tuple(name for name in sources if name not in renamed and name not in cast),
            renamed=renamed,
            cast=cast,
            missing=tuple(matching.missing),
            unused=tuple(self._unused),
            ignored=tuple(name for name in matching.ignored if name not in matching.aliases),
            notes=(*self._rule_notes, *matching.notes, *self._template.notes),
        )
