"""Keeps a Checkpointer's run under Cosmos names.

A step is saved as usual into a hidden directory, which gathers FSDP's shards and checks the replicas. Rank 0 then
streams it into `torch.save` files, and moves them into place with the trainer file last.
"""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hyperpar.checkpoint.aliasing import names_of
from hyperpar.checkpoint.format.reader import NativeSource
from hyperpar.checkpoint.loading.load import Load, LoadOptions
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.naming import TRAINER_KEY, CosmosFile, CosmosNaming
from hyperpar.checkpoint.run.steps import Steps
from hyperpar.checkpoint.saving.save import Save, SaveOptions
from hyperpar.checkpoint.source import Source
from hyperpar.checkpoint.state.containers import is_stateful
from hyperpar.checkpoint.state.flatten import FlatState
from hyperpar.checkpoint.state.nests import nest_of
from hyperpar.checkpoint.state.records import Holder
from hyperpar.errors import AlreadyExistsError, InvalidValueError, MismatchError
from hyperpar.files import sync_directory
from hyperpar.formats.chunks import slabs_of
from hyperpar.formats.cosmos.files import Iteration, key_of, listed
from hyperpar.formats.pytorch.writing import Tensor, torch_save
from hyperpar.layout import Box
from hyperpar.platform.collectives import Collectives
from hyperpar.rules import Merge, Rename, Rule
from hyperpar.rules.routes import LeafKind, MappedLeaf
from hyperpar.rules.transforms import MoveRuns
from hyperpar.storage import Storage
from hyperpar.storage.base import storage_errors

_STAGING = re.compile(r"\.iter_(\d{9,19})\.hyperpar-staging", re.ASCII)


class CosmosSteps(Steps):
    replaces_atomically = False

    def __init__(self, storage: Storage, naming: CosmosNaming) -> None:
        super().__init__(storage)
        self._naming = naming
        self._own_keys: set[str] = set()
        """Files of other keys are someone else's, and are never removed."""

    def name(self, step: int) -> str:
        return str(CosmosFile(step))

    def parse(self, name: str) -> int | None:
        file = CosmosFile.parse(name)
        return None if file is None else file.iteration

    def begun(self) -> list[int]:
        staged = {int(match[1]) for match in map(_STAGING.fullmatch, self.storage.names()) if match}
        return sorted(staged | {file.iteration for file in listed(self.storage)}, reverse=True)

    def is_committed(self, step: int) -> bool:
        """Cosmos itself writes the trainer file in no set order, so what the pointer has not reached is unfinished."""
        pointed_at = self.pointed_at()
        return self.storage.size(self.name(step)) is not None and (pointed_at is None or step <= pointed_at)

    def open(self, step: int) -> Source:
        return Iteration(self.storage, step)

    def remove(self, step: int) -> None:
        self._remove_files(step)
        shutil.rmtree(self._staging(step).location, ignore_errors=True)

    def begin_save(self, ranks: Collectives, step: int, state: Any, options: SaveOptions) -> Save:
        def describe() -> dict[str, Any]:
            if self.storage.remote:
                raise InvalidValueError(
                    f"Cosmos names need a local or shared file system, found {self.storage.location}"
                )
            if ranks.rank == 0 and self.is_committed(step) and not options.overwrite:
                raise AlreadyExistsError(f"{self.path(step)} is already there, and its files cannot be replaced as one")
            trees = {key: _as_tree(value) for key, value in _checked(state).items()}
            trees[TRAINER_KEY] = {**trees.get(TRAINER_KEY, {}), "iteration": step}
            return trees

        def publish() -> None:
            self._export(step)
            if options.after_commit is not None:
                options.after_commit()

        trees = ranks.together(describe)
        self._own_keys |= trees.keys()
        holder = _Whole({key_of(self._naming.file(step, key)): tree for key, tree in trees.items()})
        rules = (self._window(ranks, holder), *options.rules)
        return Save(
            ranks, self._staging(step), holder, replace(options, overwrite=True, rules=rules, after_commit=publish)
        )

    def begin_load(self, ranks: Collectives, source: Source, state: Any, options: LoadOptions) -> Load:
        """Each rank reads its own files, unless rules say how to merge those of another size."""
        if not isinstance(source, Iteration):
            return super().begin_load(ranks, source, state, options)
        keys = {key: key_of(self._naming.file(0, key)) for key in ranks.together(lambda: _checked(state))}
        wanted = {
            key for own in ranks.gather(msgspec.msgpack.encode([*keys.values()])) for key in msgspec.msgpack.decode(own)
        }
        stored = {key_of(file) for file in source.files if file.key in keys}
        has_iteration = isinstance(state.get(TRAINER_KEY), Mapping) and "iteration" in state[TRAINER_KEY]
        ignore = _Ignored(options.ignore, source, [] if has_iteration else [f"{TRAINER_KEY}.iteration"])
        options = replace(options, ignore=ignore)
        if stored <= wanted and all(key in stored for key in wanted if _bare(key) in map(_bare, stored)):
            renames = [Rename(f"^{key}", own) for key, own in keys.items() if key != own]
            rules = (self._window(ranks, state), *options.rules, *renames)
            return Load(ranks, lambda: source, state, replace(options, rules=rules, merge=False))
        if stored != set(map(_bare, stored)) and not any(isinstance(rule, Merge) for rule in options.rules):
            try:
                source.merged((), ignore)
            except MismatchError as error:
                raise MismatchError(f"this job's groups are not those of the files, and {error}") from None
        return super().begin_load(ranks, source, state, options)

    def _window(self, ranks: Collectives, state: Any) -> Rule:
        """Of a tensor that the framework splits over the files' groups, a file holds only its own ranks' part."""

        def held() -> bytes:
            flat = FlatState()
            flat.flatten(state)
            if flat.per_rank:
                raise InvalidValueError(
                    f"Cosmos files have no place for the PerRank {min(flat.per_rank)}; leave it out"
                )
            split = {name: view.boxes for name, view in flat.tensors.items() if view.boxes != (Box.whole(view.shape),)}
            return msgspec.msgpack.encode((own, split))

        own, boxes = str(self._naming.file(0, "model")), dict[str, set[Box]]()
        for message in set(ranks.gather_from(held)):
            file, split = msgspec.msgpack.decode(message, type=tuple[str, dict[str, list[Box]]])
            for name, parts in split.items() if file == own else ():
                boxes.setdefault(name, set()).update(parts)
        return _Window("", {name: _bounds(parts) for name, parts in boxes.items() if parts})

    def _staging(self, step: int) -> Storage:
        return self.storage.child(f".iter_{step:09d}.hyperpar-staging")

    def _remove_files(self, step: int) -> None:
        self.storage.delete([self.name(step)])
        own = [file for file in listed(self.storage) if file.iteration == step and file.key in self._own_keys]
        self.storage.delete(list(map(str, own)))

    def _export(self, step: int) -> None:
        source, staging = NativeSource(self._staging(step)), Path(self._staging(step).location)
        trees = nest_of(source, names_of(source), partial(_tensor, source))
        names = {key: self.name(step) if key == TRAINER_KEY else f"iter_{step:09d}_{key}.pt" for key in trees}
        with storage_errors("write", self.path(step)):
            for key, tree in trees.items():
                with open(staging / names[key], "wb") as file:
                    torch_save(tree, file)
                    file.flush()
                    os.fsync(file.fileno())
            self._remove_files(step)
            for key in sorted(trees, key=lambda key: key == TRAINER_KEY):
                os.replace(staging / names[key], self.storage.path(names[key]))
                sync_directory(self.storage.location)
        with suppress(OSError):
            shutil.rmtree(staging)


class _Whole(Holder):
    """As an object's state, every tensor's path is stored."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self.value)


class _Window(Rule, frozen=True):
    label: str
    boxes: dict[str, Box]

    def _apply(self, leaves: Sequence[MappedLeaf]) -> list[MappedLeaf]:
        return list(map(self._narrowed, leaves))

    def _narrowed(self, leaf: MappedLeaf) -> MappedLeaf:
        link = leaf.link
        box = self.boxes.get(link.model_prefix + link.parameter if link else leaf.name)
        if box is None or leaf.kind is LeafKind.ODD_SLOT or leaf.shape in (None, box.size):
            return leaf
        return leaf.moved(box.size, *(MoveRuns(dim, size, at) for dim, (at, size) in enumerate(zip(*box, strict=True))))


class _Ignored(NameFilter):
    """A pattern for `optim` covers `optim_mp_1` too."""

    def __init__(self, given: NameFilter, source: Iteration, more: list[str]) -> None:
        super().__init__([*given.patterns, *more])
        self._given, self._keys = given, {key_of(file): file.key for file in source.files}

    def __call__(self, name: str) -> bool:
        key, dot, rest = name.partition(".")
        name = self._keys.get(key, key) + dot + rest
        return self._given(name) or super().__call__(name)


def _bare(key: str) -> str:
    return re.sub(r"(_(mp|pp|ep)_\d+)+$", "", key)


def _bounds(boxes: set[Box]) -> Box:
    starts = tuple(map(min, zip(*(box.offset for box in boxes), strict=True)))
    ends = map(max, zip(*(box.end for box in boxes), strict=True))
    return Box(starts, tuple(end - start for start, end in zip(starts, ends, strict=True)))


def _checked(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InvalidValueError(
            f"with Cosmos names, the state is a dict such as {{'model': ..., 'optim': ...}}; found {state!r:.60}"
        )
    return state


def _as_tree(value: Any) -> Any:
    """What the tools that read these files pass to `load_state_dict`."""
    if isinstance(value, dict):
        return {key: _as_tree(item) for key, item in value.items()}
    return value.state_dict() if is_stateful(value) else value


def _tensor(source: Source, name: str) -> Tensor:
    return Tensor(
        source.ties.get(name, name), *source.tensors[name], lambda: (slab for _, slab in slabs_of(source, name))
    )
