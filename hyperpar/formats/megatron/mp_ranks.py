"""Reads an iteration with a folder for each rank. Stages and experts are put together, and merge rules do the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats import run_names
from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.files import Files
from hyperpar.formats.megatron import common as shared
from hyperpar.formats.megatron.common import EXTRA_STATE, FORMAT, Group
from hyperpar.formats.megatron.folders import SLOTS_FILE, STATE_FILE, Place, find_grid
from hyperpar.formats.megatron.numbering import ExpertNumbers, LayerNumbers, is_of_an_expert
from hyperpar.formats.megatron.rank_states import RankState
from hyperpar.formats.megatron.views import renamed_views
from hyperpar.formats.optimizers import TORCH
from hyperpar.formats.pytorch.optimizers import slot_name
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.saved_file import NO_CRCS, as_damage
from hyperpar.formats.rank_merging import Merger, RankCopy
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import TiledReader, TileTable
from hyperpar.formats.unread import unread_entries
from hyperpar.garbage_collection import garbage_collection_paused
from hyperpar.layout import Box
from hyperpar.metadata import StoredTensor
from hyperpar.rules import Interleave
from hyperpar.rules.patterns import compile_pattern
from hyperpar.storage import Storage

_UNMATCHED = (
    "the optimizer (what {folder} has of it does not fit the parameters in Megatron's usual order and groups, so their "
    "names cannot be told; resume in Megatron, and save once with --ckpt-format torch_dist)"
)
_GATED_HINT = """\
# Each rank has its part of a gated MLP's gate, and then of the other half. If the program has the whole gate first,
# as Megatron has in one process, keep this rule too. Otherwise remove it.
[[rule]]
kind = "interleave"
pattern = "{pattern}"
sizes = [1, 1]
stored_groups = {ranks}
"""
# A last stage has a copy of a tied embedding under one of these names.
_TIED_COPIES = ("output_layer.weight", "word_embeddings_for_head.weight")


def open_rank_folders(storage: Storage, names: Sequence[str], folders: Sequence[str]) -> Reader:
    with as_damage(storage.location), garbage_collection_paused():
        iteration = _Iteration(storage, folders, unread_entries(names, folders))
        return iteration.merged((), lambda _: False) if iteration.grid.tp == 1 else _SideBySide(iteration)


class _Iteration:
    """All the folders.

    Attributes:
        copies: For each tensor of the whole model and its optimizer, what each tensor-parallel rank has of it.
    """

    def __init__(self, storage: Storage, folders: Sequence[str], unread: Sequence[str]) -> None:
        self.location = storage.location
        files = Files(storage)
        first = self._first = RankState(files, folders[0])
        self._arguments = shared.arguments_of(first.common)
        has_experts = any(is_of_an_expert(name) for entries in first.chunks for name in entries)
        self.grid, self._notes = find_grid(storage, folders, self._arguments, has_experts)
        names = {place: self.grid.folder(place) for place in self.grid.places()}
        self._ranks = {
            place: first if name == first.folder else RankState(files, name) for place, name in names.items()
        }
        self._check_one_save()
        self._unread = [*unread, *(name for rank in self._ranks.values() for name in rank.unread)]
        self._step = shared.step_of(first.common, storage.location)

        by_chunk = {
            (chunk, place.pp): entries
            for place, rank in self._ranks.items()
            for chunk, entries in enumerate(rank.chunks)
        }
        self._layers = LayerNumbers(by_chunk, self._arguments)
        self._notes += self._layers.notes
        every_name = (name for entries in by_chunk.values() for name in entries)
        self._experts = ExpertNumbers(every_name, self._arguments, self.grid, storage.location)
        self.copies: dict[str, dict[int, RankCopy]] = {}
        self._weight_names: dict[str, str] = {}
        self._stages: dict[str, int] = {}
        self._others: dict[str, Any] = {}
        self._settings: dict[str, Group | None] = {}
        self._slot_keys: set[str] = set()
        self._collect_weights()
        self._collect_slots()

    def merged(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Reader:
        table = self.new_table()
        merger = Merger(table, rules)
        for name, copies in self.copies.items():
            if not ignore(name):
                merger.add(name, list(copies.values()), follows=self._weight_names.get(name))
        merger.raise_problems("the mp_rank_NN folders", self._gated_hint())
        if self._gated_hint() and not any(isinstance(rule, Interleave) for rule in rules):
            table.notes.append(
                "each rank's part of a gated MLP's first layer has its gate and then its other half, and merging keeps "
                f"that order; for the whole gate first, add Interleave(pattern, [1, 1], stored_groups={self.grid.tp})"
            )
        for name, value in self._others.items():
            add_subtree(table, name, value, STATE_FILE)
        self._complete_optimizer(table)
        table.optional.update(name for name in (*table.tensors, *table.values) if self._is_optional(name))
        reader: Reader = TiledReader(table, **self.fields(), other_views=lambda: renamed_views(reader))
        return reader

    def new_table(self) -> TileTable:
        table = TileTable(self.location)
        shared.add_progress(table, self._first.common, self._step, f"{self._first.folder}/{STATE_FILE}")
        return table

    def fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "optimizer_conventions": [TORCH],
            "unchecked": None if all(rank.has_checksums for rank in self._ranks.values()) else NO_CRCS,
            "step": self._step,
            "details": {"tp": self.grid.tp, "pp": self.grid.pp, "ep": self.grid.ep},
            "unread": self._unread,
            "notes": self._notes,
        }

    def _check_one_save(self) -> None:
        expected = self._first.common.get("iteration")
        for rank in self._ranks.values():
            found = rank.common.get("iteration")
            if found != expected:
                raise DamagedError(
                    f"{self.location}/{rank.folder} is of iteration {found!r:.40}, and {self._first.folder} of "
                    f"{expected!r:.40}; copy them again"
                )

    def _collect_weights(self) -> None:
        for place, rank in self._ranks.items():
            for chunk, entries in enumerate(rank.chunks):
                for own_name, own_value in entries.items():
                    for name, value in self._renamed(own_name, own_value, chunk, place):
                        self._check_in_one_stage(name, place)
                        if isinstance(value, FileArray) and EXTRA_STATE not in name:
                            self._add_copy(f"{run_names.MODEL}.{name}", value, place, STATE_FILE)
                        else:
                            self._others.setdefault(f"{run_names.MODEL}.{name}", value)

    def _collect_slots(self) -> None:
        ranks = self._ranks
        if not self._first.optimizers:
            self._unread += [f"{rank.folder}/{SLOTS_FILE}" for rank in ranks.values() if rank.has_slots_file]
            return
        if self._first.is_distributed and not any(rank.has_slots_file for rank in ranks.values()):
            self._unread.append(f"the optimizer (its state belongs in {SLOTS_FILE}, which no folder has)")
            return
        matches = {}
        for place, rank in ranks.items():
            states = rank.optimizer_states()
            if states is None:
                self._unread.append(_UNMATCHED.format(folder=rank.folder))
                return
            matches[place] = states
        for place, states in matches.items():
            file = SLOTS_FILE if ranks[place].is_distributed else STATE_FILE
            for parameter, state in states.items():
                for name, _ in self._renamed(parameter.name, parameter.array, parameter.chunk, place):
                    self._settings.setdefault(name, state.settings)
                for key, own_array in state.slots.items():
                    self._slot_keys.add(key)
                    for name, array in self._renamed(parameter.name, own_array, parameter.chunk, place):
                        self._weight_names[slot_name(key, name)] = f"{run_names.MODEL}.{name}"
                        self._add_copy(slot_name(key, name), array, place, file)

    def _renamed(self, name: str, value: Any, chunk: int, place: Place) -> Iterator[tuple[str, Any]]:
        return self._experts.renamed(self._layers.renamed(name, chunk, place.pp), value, place.ep)

    def _check_in_one_stage(self, name: str, place: Place) -> None:
        is_repeated = self._stages.setdefault(name, place.pp) != place.pp
        if is_repeated and "embedding" not in name and not name.endswith((EXTRA_STATE, "inv_freq", *_TIED_COPIES)):
            raise UnsupportedFormatError(
                f"several pipeline stages of {self.location} have {name}, and it is in no list called layers, so it "
                "cannot be renumbered; resume in Megatron, and save once with --ckpt-format torch_dist"
            )

    def _add_copy(self, name: str, array: FileArray, place: Place, file: str) -> None:
        """Of the ranks that have the same part, such as those with different experts, the first is read."""
        part = place.tp % self.grid.expert_tp if is_of_an_expert(name) else place.tp
        tensor = StoredTensor(array.shape, array.dtype)
        copy = RankCopy(f"{self.grid.folder(place)}/{file}", part, tensor, array.read_into)
        self.copies.setdefault(name, {}).setdefault(part, copy)

    def _complete_optimizer(self, table: TileTable) -> None:
        if not self._settings:
            return
        groups: dict[str, dict[str, Any]] = {}
        if self._first.is_distributed:
            groups[""] = dict(shared.shared_group(table, self._first.optimizers, list(self._settings)))
        for name, settings in self._settings.items():
            if settings is not None:
                groups.setdefault(repr(settings), {**settings, "params": []})["params"].append(name)
        count = shared.update_count(self._first.optimizers)
        shared.complete_optimizer(table, list(groups.values()), self._slot_keys, count, self._step)

    def _is_optional(self, name: str) -> bool:
        is_tied = self._arguments.get("untie_embeddings_and_output_weights") is False
        return EXTRA_STATE in name or (is_tied and name.endswith(_TIED_COPIES))

    def _gated_hint(self) -> str:
        if not any(self._arguments.get(flag) for flag in ("swiglu", "geglu", "quick_geglu")):
            return ""
        pairs = [("mlp.linear_fc1", self.grid.tp), ("shared_experts.linear_fc1", self.grid.tp)]
        pairs += [("mlp.dense_h_to_4h", self.grid.tp), ("local_experts.*.linear_fc1", self.grid.expert_tp)]
        rules = []
        for module, ranks in pairs:
            for pattern in f"{module}.weight", f"{module}.bias":
                if ranks > 1 and any(map(compile_pattern(pattern).search, self.copies)):
                    rules.append(_GATED_HINT.format(pattern=pattern, ranks=ranks))
        return "\n".join(rules)


class _SideBySide(TiledReader):
    """Each tensor-parallel rank's parts, as in `model_mp_1.<name>`. `joined` makes whole tensors of them."""

    def __init__(self, iteration: _Iteration) -> None:
        self._iteration = iteration
        table = iteration.new_table()
        for name, copies in iteration.copies.items():
            key, _, rest = name.partition(".")
            for copy in copies.values():
                table.add(f"{key}_mp_{copy.rank}.{rest}", copy.tensor, [copy.tile(Box.whole(copy.tensor.shape))])
        super().__init__(table, **iteration.fields())

    def joined(self, rules: Sequence[Any], ignore: Callable[[str], bool]) -> Reader:
        return self._iteration.merged(rules, ignore)
