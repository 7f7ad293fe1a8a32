"""Parses the files in the `mp_rank_NN` folders."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hyperpar.errors import DamagedError
from hyperpar.formats.files import Files
from hyperpar.formats.megatron.common import chained, torch_state
from hyperpar.formats.megatron.folders import SLOTS_FILE, STATE_FILE
from hyperpar.formats.megatron.rank_optimizers import Parameter, State, match_buffers, match_positions, parameters_of
from hyperpar.formats.pytorch.saved_file import as_damage
from hyperpar.formats.pytorch.small_reads import saved_file
from hyperpar.formats.unread import unread_entries

_CHUNK = re.compile(r"model(\d*)", re.ASCII)


class RankState:
    """One folder.

    Attributes:
        chunks: The entries of each virtual chunk of the model, by their names on this rank.
        common: The rest of `model_optim_rng.pt`.
        optimizers: The state of each optimizer, as that file has it.
        unread: The folder's other entries.
    """

    def __init__(self, files: Files, folder: str) -> None:
        self.folder = folder
        self._files = files
        names = files.storage.child(folder).names()
        self.has_slots_file = SLOTS_FILE in names
        self.unread = unread_entries(names, (STATE_FILE, SLOTS_FILE), folder)
        path = files.storage.path(f"{folder}/{STATE_FILE}")
        saved = saved_file(files, f"{folder}/{STATE_FILE}")
        self.has_checksums = saved.has_checksums
        with as_damage(path):
            numbers = {key: int(match[1] or 0) for key in saved.value if (match := _CHUNK.fullmatch(key))}
            self.chunks = [dict(_entries(saved.value[key])) for key in sorted(numbers, key=numbers.__getitem__)]
            self.common = {key: value for key, value in saved.value.items() if key not in numbers}
        if not self.chunks:
            raise DamagedError(f"expected a model in {path}, found only {list(self.common)!r:.200}; copy it again")
        self.optimizers = chained(self.common.get("optimizer"))

    @property
    def is_distributed(self) -> bool:
        """Whether the optimizer's slots belong in the other file."""
        return any("state" not in torch_state(saved) for saved in self.optimizers)

    def optimizer_states(self) -> Mapping[Parameter, State] | None:
        """What the optimizers have for each parameter, or None if that cannot be told."""
        parameters = parameters_of(self.chunks)
        name = f"{self.folder}/{SLOTS_FILE if self.is_distributed else STATE_FILE}"
        with as_damage(self._files.storage.path(name)):
            if self.is_distributed:
                return match_buffers(saved_file(self._files, name).value, parameters)
            return match_positions(self.optimizers, parameters)


def _entries(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The models from before Megatron-Core have a dict for each of their parts."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield re.sub(r"^(module\.)+", "", f"{prefix}{key}"), value
