"""Finds the msgpack files that `flax.training.checkpoints` saves as a run's steps.

Each is written as `<prefix>tmp` and then renamed, so a file with a number has been finished.
"""

from collections.abc import Sequence
from functools import partial

from hyperpar.errors import DamagedError, NotFoundError, UnsupportedFormatError
from hyperpar.formats.flax.msgpack_file import is_msgpack_tree
from hyperpar.formats.flax.reading import STEP_PREFIX, open_files, parse_name
from hyperpar.formats.flax.training_views import OPTIMIZER_KEYS
from hyperpar.formats.found_steps import FoundStep
from hyperpar.formats.reader import Reader
from hyperpar.formats.step_names import parse_step_name
from hyperpar.state.names import some_names
from hyperpar.storage import Storage


def find_flax_steps(storage: Storage, names: Sequence[str]) -> list[FoundStep]:
    series: dict[str, dict[int, str]] = {}
    for name in names:
        parsed = parse_name(name)
        if parsed is None or parse_step_name(name) is not None:
            continue
        if _is_usual_prefix(parsed[0]) or name.endswith(".msgpack"):
            series.setdefault(parsed[0], {})[parsed[1]] = name
    runs = [_files(storage, files) for prefix, files in series.items() if _is_run(storage, prefix, files)]
    steps = [(step, name) for files in runs for step, name in files.items()]
    if len(runs) > 1:
        refuse = partial(_refuse_series, storage, [name for _, name in steps])
        return [FoundStep(step, name, refuse) for step, name in steps]
    return [FoundStep(step, name, partial(_open_step, storage, name, step)) for step, name in steps]


def _is_usual_prefix(prefix: str) -> bool:
    return STEP_PREFIX.fullmatch(prefix) is not None or (prefix.endswith("_") and not prefix.endswith("rank_"))


def _files(storage: Storage, entries: dict[int, str]) -> dict[int, str]:
    """Flax has since gone over to Orbax, so some steps of a run may be folders."""
    return {step: name for step, name in entries.items() if storage.child(name).kind() == "file"}


def _is_run(storage: Storage, prefix: str, entries: dict[int, str]) -> bool:
    """The first and the last entry stand for the series, so that another tool's costs only two requests."""
    ends = _files(storage, {step: entries[step] for step in (min(entries), max(entries))})
    for step, name in ends.items():
        if name.endswith(".msgpack") or _starts_as_msgpack(storage, name):
            return STEP_PREFIX.fullmatch(prefix) is not None or _holds_a_step(storage, prefix, step, name)
    return False


def _starts_as_msgpack(storage: Storage, name: str) -> bool:
    try:
        return is_msgpack_tree(storage.open(name))
    except (DamagedError, NotFoundError):  # a running job has just removed it
        return False


def _holds_a_step(storage: Storage, prefix: str, step: int, name: str) -> bool:
    """Pretrained weights may have a name such as `resnet_50`, and a whole published state one such as `gpt-2`."""
    try:
        metadata = open_files(storage, [name], storage.path(name), None).metadata
    except DamagedError:
        return _is_usual_prefix(prefix)
    if not _is_usual_prefix(prefix):
        return metadata.step == step and not prefix.endswith(("rank", "rank_"))
    return any(key in OPTIMIZER_KEYS for own in metadata.names for key in own.split("."))


def _open_step(storage: Storage, name: str, step: int) -> Reader:
    return open_files(storage, [name], storage.path(name), step)


def _refuse_series(storage: Storage, names: Sequence[str]) -> Reader:
    raise UnsupportedFormatError(
        f"{storage.location} holds several series of Flax checkpoints ({some_names(names)}); name one of them. To "
        "continue from it, give a Checkpointer a new directory, and resume with "
        "start=StartingPoint(path, everything=True)"
    )
