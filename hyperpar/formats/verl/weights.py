"""The model of one of verl's workers, as rank 0's file describes it."""

import re
from collections.abc import Iterator, Sequence

from hyperpar.formats.file_arrays import FileArray
from hyperpar.formats.pytorch.reading import add_subtree
from hyperpar.formats.pytorch.small_reads import first_elements
from hyperpar.formats.tiles import TileTable
from hyperpar.formats.verl.rank_files import WEIGHTS, RankFiles
from hyperpar.formats.verl.shards import is_tensor, own_part, spread_of
from hyperpar.metadata import enclosing_names
from hyperpar.state.names import some_names

_FSDP1_WRAPPER = "_fsdp_wrapped_module"
_WRAPPERS = re.compile(rf"(?<![^.])({_FSDP1_WRAPPER}|_checkpoint_wrapped_module|_orig_mod)(\.|$)")
_COMPARED_ELEMENTS = 256


class Weights:
    """The tensors of a `state_dict`, in its order, and without wrappers in their names.

    Attributes:
        spreads: Which ranks have each tensor.
        ranks: Those among which FSDP1 has cut each flat parameter, in order.
        is_fsdp1: Whether the model was wrapped by FSDP1.
    """

    def __init__(self, files: RankFiles) -> None:
        self._files = files
        saved = files.parsed(WEIGHTS, 0)
        self._stored = saved.value
        self._keys = {_unwrapped(key): key for key, value in self._stored.items() if is_tensor(value)}
        path = files.path(WEIGHTS, 0)
        self.spreads = {name: spread_of(self._stored[key], f"{key} in {path}") for name, key in self._keys.items()}
        self._ties = self._names_for_one_array()
        self._units = [_unwrapped(name) for name in saved.module_names if name.endswith(_FSDP1_WRAPPER)]
        self.is_fsdp1 = bool(self._units)
        sharded = [spread for spread in self.spreads.values() if spread.is_sharded]
        self.ranks = [shard.rank for shard in sharded[0].shards] if sharded else [0]

    def add_to(self, table: TileTable, prefix: str) -> None:
        for name, spread in self.spreads.items():
            if name in self._ties:
                table.add_tie(f"{prefix}.{name}", f"{prefix}.{self._ties[name]}")
            else:
                table.add(f"{prefix}.{name}", spread.tensor, self._files.tiles(WEIGHTS, (self._keys[name],), spread))
        for key, value in self._stored.items():
            if not is_tensor(value):
                add_subtree(table, f"{prefix}.{_unwrapped(key)}", value, self._files.name(WEIGHTS, 0))
        whole = [f"{prefix}.{name}" for name, spread in self.spreads.items() if not spread.is_sharded]
        if whole and self._files.world_size > 1:
            table.notes.append(f"{some_names(whole)}: every rank saved its own, as it does a buffer; rank 0's is read")

    def possible_parameters(self) -> Iterator[list[str]]:
        """What `model.parameters()` may have given, the likeliest first. It has no buffers, and a tied weight once."""
        sharded = [name for name, spread in self.spreads.items() if spread.is_sharded]
        parameters = [name for name in sharded or self.spreads if name not in self._ties]
        yield parameters
        # FSDP1 saves a tied weight as two copies.
        first_names: dict[object, str] = {}
        yield [name for name in parameters if first_names.setdefault(self._likeness(name), name) == name]

    def units(self, parameters: Sequence[str]) -> list[list[str]]:
        """The parameters of each of FSDP1's flat parameters. Each belongs to the innermost wrapped module around it."""
        members: dict[str, list[str]] = {unit: [] for unit in ("", *self._units)}
        for parameter in parameters:
            members[next(name for name in enclosing_names(parameter) if name in members)].append(parameter)
        return [names for names in members.values() if names]

    def _own_array(self, name: str) -> FileArray | None:
        return own_part(self._stored[self._keys[name]])[0]

    def _names_for_one_array(self) -> dict[str, str]:
        first_names: dict[object, str] = {}
        ties = {}
        for name, spread in self.spreads.items():
            array = self._own_array(name)
            if array is not None and 0 not in array.shape:
                first_name = first_names.setdefault((array, spread.tensor), name)
                if first_name != name:
                    ties[name] = first_name
        return ties

    def _likeness(self, name: str) -> object:
        """What two copies of a matrix have in common. Vectors, and matrices of one value, are often alike by chance."""
        array = self._own_array(name)
        if array is None or len(array.shape) < 2:
            return name
        start = first_elements(array, _COMPARED_ELEMENTS)
        return name if (start == start[:1]).all() else (self.spreads[name].tensor, start.tobytes())


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")
