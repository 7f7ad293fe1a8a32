"""The two values between `convert` and a format that it writes: what is asked for, and what the format will do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata, StoredTensor


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """What a format is asked to export.

    Args:
        reader: The checkpoint, after `select`, `ignore` and the rules. It has no `PerRank`.
        like: A checkpoint whose structure and names the export is to have, in this format or in hyperpar's own.
        assets: The config and tokenizer files to carry along, by their paths within the export.
        shard_bytes: The size of the largest file that the user wants, for formats that can split a checkpoint.
        base: For `hf` and `peft`, the weights that lie beside the assets' config, unless they are the source's.
        destination_name: The last part of the destination's path, for formats whose tool goes by that name.
    """

    reader: Reader
    like: Reader | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    shard_bytes: int = 5 * 10**9
    base: Metadata | None = None
    destination_name: str = ""


@dataclass(frozen=True, kw_only=True)
class ExportPlan:
    """What a format will write. Making a plan changes nothing, and raises every refusal, so a dry run stops there.

    Args:
        tensors: The shape and dtype of each tensor, by the name that it is written under.
        carried: The names of the request's tensors and values that the export holds, each with its name there. The
            user is told that every other name is left out.
        write: Writes the export at a local path, which is a directory that holds only the assets, or else a new file's.
            That is moved into place, durably, once the call has returned.
        assets: The config and tokenizer files, as they are to be written. The user is told of any that are dropped.
        notes: A sentence on each thing that was guessed, or that will differ from what the tool expects.
    """

    tensors: Mapping[str, StoredTensor]
    carried: Mapping[str, str]
    write: Callable[[Path], None]
    assets: Mapping[str, bytes] = field(default_factory=dict)
    notes: Sequence[str] = ()
