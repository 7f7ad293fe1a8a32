"""Writes an iteration's files.

The ranks save as usual into a hidden directory, which gathers the shards and checks the replicas. Rank 0 then streams
that into `torch.save` files, and moves them into place with the trainer file last.
"""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from hyperpar.files import sync_directory
from hyperpar.formats.cosmos.naming import TRAINER_KEY, CosmosFile
from hyperpar.formats.cosmos.reading import cosmos_files
from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.native.reader import NativeReader
from hyperpar.formats.native.writer import NativeWriter
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.formats.pytorch.pickling import Tensor, torch_save
from hyperpar.formats.reader import Reader
from hyperpar.formats.tiles import slabs_of
from hyperpar.formats.writer import Save
from hyperpar.state.order import saved_order
from hyperpar.state.trees import stored_tree
from hyperpar.storage import Storage
from hyperpar.storage.base import storage_errors

_HIDDEN_DIRECTORY = re.compile(r"\.iter_(\d{9,19})\.hyperpar-staging", re.ASCII)


def unfinished_iterations(run: Storage) -> set[int]:
    """The iterations whose hidden directories are still there."""
    return {int(match[1]) for match in map(_HIDDEN_DIRECTORY.fullmatch, run.names()) if match}


def remove_iteration(run: Storage, iteration: int, keys: Collection[str]) -> None:
    """Removes an iteration's files of these keys. Files of other keys are someone else's."""
    _remove_files(run, iteration, keys)
    shutil.rmtree(_hidden_directory(run, iteration).location, ignore_errors=True)


class CosmosWriter(NativeWriter):
    """Writes a state whose top-level keys are those of the files, such as `model_mp_1`.

    Args:
        run: The run's directory, which is local.
        iteration: The step.
        keys: The keys, without ranks, whose earlier files of this iteration are to be replaced.
    """

    def __init__(self, run: Storage, iteration: int, keys: Collection[str]) -> None:
        super().__init__(_hidden_directory(run, iteration))
        self._run = run
        self._iteration = iteration
        self._keys = keys

    def commit(self, save: Save, reports: Sequence[bytes]) -> None:
        super().commit(save, reports)
        reader = NativeReader(self.storage)
        check_dtypes(reader.metadata, lambda dtype: dtype in DTYPES.values(), "PyTorch has no")
        trees = stored_tree(reader.metadata, saved_order(reader.metadata), partial(_streamed_tensor, reader))
        hidden = Path(self.storage.location)
        with storage_errors("write", self._run.path(self._file_name(TRAINER_KEY))):
            for key, tree in trees.items():
                with open(hidden / self._file_name(key), "wb") as file:
                    torch_save(tree, file)
                    file.flush()
                    os.fsync(file.fileno())
            _remove_files(self._run, self._iteration, self._keys)
            for key in sorted(trees, key=lambda key: key == TRAINER_KEY):
                os.replace(hidden / self._file_name(key), self._run.path(self._file_name(key)))
                sync_directory(self._run.location)
        shutil.rmtree(hidden, ignore_errors=True)

    def has_committed(self, save: Save) -> bool:
        """The hidden directory is removed once its files are in place, so its manifest cannot tell for long."""
        return super().has_committed(save) or self._run.size(self._file_name(TRAINER_KEY)) is not None

    def _file_name(self, key: str) -> str:
        return str(CosmosFile(self._iteration)) if key == TRAINER_KEY else f"iter_{self._iteration:09d}_{key}.pt"


def _hidden_directory(run: Storage, iteration: int) -> Storage:
    return run.child(f".iter_{iteration:09d}.hyperpar-staging")


def _remove_files(run: Storage, iteration: int, keys: Collection[str]) -> None:
    # The trainer file goes first, so that a crash leaves no iteration that looks whole.
    run.delete([str(CosmosFile(iteration))])
    run.delete([str(file) for file in cosmos_files(run) if file.iteration == iteration and file.key in keys])


def _streamed_tensor(reader: Reader, name: str) -> Tensor:
    shape, dtype = reader.metadata.tensors[name]
    slabs = (array for _, array in slabs_of(reader, name))
    return Tensor(reader.metadata.ties.get(name, name), shape, dtype, slabs)
