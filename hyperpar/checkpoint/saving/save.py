"""The steps of one save, which every rank takes together."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hyperpar.checkpoint.collection import collection_paused
from hyperpar.checkpoint.format.data_file import BLOCK_BYTES
from hyperpar.checkpoint.format.manifest import FileEntry, Manifest
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.saving import agreement, directory
from hyperpar.checkpoint.saving.census import Census
from hyperpar.checkpoint.saving.holdings import describe_holdings
from hyperpar.checkpoint.saving.plan import SavePlan
from hyperpar.checkpoint.saving.streams import live_chunks
from hyperpar.checkpoint.saving.writer import Checksums, Chunks, hash_pieces, write_file
from hyperpar.checkpoint.state.flatten import FlatState, check_each
from hyperpar.checkpoint.state.records import pack_record, record_lengths, record_view
from hyperpar.errors import InvalidValueError
from hyperpar.platform import TensorView
from hyperpar.platform.collectives import Collectives, digest
from hyperpar.platform.lifecycle import check_may_commit, slow_work
from hyperpar.rules import Rules, StoredState, as_rules, idle_rule_notes, stored_state
from hyperpar.storage import Location, open_storage

_CACHED_PLANS = 4
_plans: dict[tuple[Any, ...], SavePlan] = {}


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = False
    first_replica: NameFilter = field(default_factory=NameFilter)
    rules: Rules = field(default_factory=lambda: as_rules(None))
    step: int | None = None
    after_commit: Callable[[], object] | None = None
    """Runs on rank 0, perhaps in the background. The save has not ended until it has."""
    records: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The tensors that already hold a record for each rank, as when a checkpoint is converted."""


class _Offer(msgspec.Struct, array_like=True):
    structure_digest: bytes
    values_digest: bytes
    boxes: bytes
    options_digest: bytes
    save_id: str


class Report(msgspec.Struct, array_like=True):
    """What a rank has to say once its file is durable."""

    file: FileEntry | None
    replica_digests: dict[int, int]


class Save:
    """Creating one is collective: it describes the state, agrees on a plan and makes the directory."""

    @slow_work()
    @collection_paused()
    def __init__(self, ranks: Collectives, location: Location, state: Any, options: SaveOptions) -> None:
        self.ranks, self.options = ranks, options
        self.checksums: Checksums = {}
        (stored, records), messages = ranks.exchange(lambda: self._flatten(location, state))
        self._record_lengths = record_lengths(messages) | {name: list(own) for name, own in options.records.items()}
        (structure, values), messages = ranks.exchange(lambda: self._offer(stored, records))
        offers = [msgspec.msgpack.decode(message, type=_Offer) for message in messages]
        if len({offer.options_digest for offer in offers}) > 1:
            raise InvalidValueError(
                "the ranks passed different step, overwrite or first_replica arguments; pass the same"
            )
        self.id = offers[0].save_id
        structures = ranks.share(structure, [offer.structure_digest for offer in offers])
        all_values = ranks.share(values, [offer.values_digest for offer in offers])

        def decide() -> None:
            self.plan = self._plan(offers, structures)
            self._values = agreement.merge_values(
                all_values, [*self.plan.tensors, *self.plan.ties], options.first_replica
            )
            if ranks.rank == 0:
                directory.make_room(self.storage, options.overwrite)

        ranks.together(decide)

    @slow_work()
    def run(self) -> None:
        def write() -> bytes:
            self.prepare_reads()
            replicas = self.plan.unwritten
            self.checksums = hash_pieces(replicas, live_chunks(self.views, replicas))
            return self.write(live_chunks(self.views, self.plan.file.pieces))

        with self.abandoning_on_failure():
            reports = self.gather_reports(write)
        self.ranks.together(lambda: self.commit(reports) if self.ranks.rank == 0 else None)

    def prepare_reads(self) -> None:
        for name in self.plan.tensors:
            if name in self.views:
                self.views[name].prepare_read()

    def write(self, chunks: Chunks) -> bytes:
        """Returns the encoded report. Uses no collective."""
        name = directory.data_file_name(self.id, self.ranks.rank)
        entry, checksums = write_file(self.storage, name, self.plan.file, chunks)
        self.checksums |= checksums
        return msgspec.msgpack.encode(Report(entry, agreement.replica_digests(self.plan.replicated, self.checksums)))

    def gather_reports(self, report: Callable[[], bytes]) -> list[Report]:
        reports = decode_reports(self.ranks.gather_from(report))
        if disputed := agreement.disputed_sets(report.replica_digests for report in reports):
            raise agreement.name_disputed(self.ranks, disputed, self.plan.replicated, self.checksums)
        return reports

    def commit(self, reports: Sequence[Report]) -> None:
        """On rank 0 alone. Uses no collective."""
        manifest = Manifest(
            platform=self._platform_name,
            world_size=self.ranks.size,
            block_bytes=BLOCK_BYTES,
            files=[report.file for report in reports],
            tilings=self.plan.tilings,
            tensors=self.plan.tensors,
            ties=self.plan.ties,
            values=self._values.values,
            origins=self._values.origins,
            per_rank=self._record_lengths,
            save_id=self.id,
            step=self.options.step,
        )
        check_may_commit()
        directory.commit(self.storage, manifest, self.options.overwrite)
        if self.options.after_commit is not None:
            self.options.after_commit()

    @contextmanager
    def abandoning_on_failure(self) -> Iterator[None]:
        """Only rank 0 can know that no commit has been tried, so only it removes files."""
        try:
            yield
        except BaseException:
            if self.ranks.rank == 0:
                directory.abandon(self.storage, self.id)
            raise

    def _flatten(self, location: Location, state: Any) -> tuple[tuple[StoredState, dict[str, bytes]], bytes]:
        self.storage = open_storage(location)
        flat = state if isinstance(state, FlatState) else FlatState()
        if flat is not state:
            flat.flatten(state)
        self._platform_name = flat.platform_name() or self.ranks.platform.name
        check_each(flat.tensors, lambda view: view.check_readable(), "these tensors cannot be saved")
        stored = stored_state(flat, self.options.rules)
        for note in idle_rule_notes([stored.usage]):  # no warning: another rank's tensors may be what it is for
            logging.getLogger("hyperpar").info("rank %d: %s", self.ranks.rank, note)
        records = {name: pack_record(name, per_rank.value) for name, per_rank in stored.per_rank.items()}
        return (stored, records), msgspec.msgpack.encode({name: len(record) for name, record in records.items()})

    def _offer(self, stored: StoredState, records: dict[str, bytes]) -> tuple[tuple[bytes, bytes], bytes]:
        self.views: dict[str, TensorView] = stored.tensors | {
            name: record_view(record, self._record_lengths[name], self.ranks.rank) for name, record in records.items()
        }
        structure, boxes = describe_holdings(self.views)
        values = agreement.encode_values(stored.values, stored.origins)
        options = digest(
            repr((self.options.step, self.options.overwrite, self.options.first_replica.patterns)).encode()
        )
        offer = _Offer(digest(structure), digest(values), boxes, options, directory.new_save_id())
        return (structure, values), msgspec.msgpack.encode(offer)

    def _plan(self, offers: list[_Offer], structures: list[bytes]) -> SavePlan:
        """Training saves the same structure again and again, so recent plans are kept."""
        boxes, excused = [offer.boxes for offer in offers], self.options.first_replica
        holdings = digest(msgspec.msgpack.encode([[offer.structure_digest for offer in offers], boxes]))
        key = (holdings, self.ranks.rank, excused.patterns)
        plan = _plans.pop(key, None) or SavePlan(Census(structures, boxes, excused), self.ranks.rank, self.ranks.size)
        _plans[key] = plan
        if len(_plans) > _CACHED_PLANS:
            del _plans[next(iter(_plans))]
        return plan


def decode_reports(messages: Iterable[bytes | bytearray]) -> list[Report]:
    return [msgspec.msgpack.decode(message, type=Report) for message in messages]
