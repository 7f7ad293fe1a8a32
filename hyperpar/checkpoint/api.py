"""Saving, loading and reading one checkpoint."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from hyperpar.checkpoint.contents import Contents
from hyperpar.checkpoint.load_path import load_path
from hyperpar.checkpoint.loading.report import LoadReport, warn_of_surprises, with_notes
from hyperpar.checkpoint.loading.request import LoadOptions
from hyperpar.checkpoint.locate import open_joined
from hyperpar.checkpoint.occupied import CarefulWriter
from hyperpar.checkpoint.saving.committing import write_and_commit
from hyperpar.checkpoint.saving.ignoring import Ignore
from hyperpar.checkpoint.saving.pending import PendingSave
from hyperpar.checkpoint.saving.preparing import PreparedSave, prepare_save
from hyperpar.checkpoint.saving.request import SaveOptions, SaveRequest, request_save
from hyperpar.checkpoint.saving.saver import Saver, plain_saver
from hyperpar.formats.single_pass import SinglePass
from hyperpar.garbage_collection import garbage_collection_paused
from hyperpar.platform import Group
from hyperpar.rules import RulesLike, as_rules
from hyperpar.state.capture import capture
from hyperpar.state.names import NameFilter
from hyperpar.storage import open_storage

State = TypeVar("State")


@garbage_collection_paused()
def save(
    path: str | os.PathLike[str],
    state: Any,
    *,
    overwrite: bool = False,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    first_replica: Iterable[str] = (),
    group: Group | None = None,
) -> None:
    """Writes a state to a directory, and returns once the checkpoint is durable. Every rank calls it.

    Args:
        path: A directory on storage that the ranks share, or its URL.
        state: Tensors, models, optimizers and plain values, in any containers.
        overwrite: Whether to replace a checkpoint that is already there. That stays whole until the new one is.
        ignore: Patterns of names to leave out, by the state's names or by those that `rules` give them. They need not
            be saveable. Pass the same patterns to `load`.
        rules: How the state's tensors relate to the stored ones: a list of rules, or a TOML file of them.
        first_replica: Patterns of names that may differ between ranks. The lowest rank's copy of those is saved.
        group: The ranks that save together, if not the whole job. Only they call it.

    Raises:
        AlreadyExistsError: If there is a checkpoint at the path, and `overwrite` is false; or if the directory holds
            a run or another tool's checkpoint, which the save would hide.
        InvalidValueError: If the state holds something that cannot be saved.
        MismatchError: If the ranks disagree about state that they share, or no rank holds some part of a tensor.
        StorageError: If writing fails. Like every error, it is raised on all the ranks.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> hp.save("checkpoint", {"weight": np.ones((2, 3)), "epoch": 4})
        >>> sorted(hp.read("checkpoint"))
        ['epoch', 'weight']
    """
    write_and_commit(_prepare(plain_saver(group), path, state, overwrite, ignore, rules, first_replica))


@garbage_collection_paused()
def save_async(
    path: str | os.PathLike[str],
    state: Any,
    *,
    overwrite: bool = False,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    first_replica: Iterable[str] = (),
    group: Group | None = None,
) -> PendingSave:
    """Copies a state aside, and writes it in the background while training goes on. Every rank calls it.

    The state may change as soon as this returns. If the writing fails, the failure is raised on every rank by
    `result`, or by the same group's next `save`, `save_async` or `load`. Failing those, it is reported at exit.

    Args:
        path: As for `save`.
        state: As for `save`.
        overwrite: As for `save`.
        ignore: As for `save`.
        rules: As for `save`.
        first_replica: As for `save`.
        group: As for `save`.

    Returns:
        The save that is under way.

    Raises:
        HyperparError: For whatever `save` can find wrong before it writes.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> weight = np.ones(3)
        >>> saving = hp.save_async("checkpoint", {"weight": weight})
        >>> weight += 1
        >>> saving.result()
        >>> hp.read("checkpoint")["weight"]
        array([1., 1., 1.])
    """
    saver = plain_saver(group)
    prepared = _prepare(saver, path, state, overwrite, ignore, rules, first_replica)
    return saver.start(prepared, prepared.agreed.writer.location)


@garbage_collection_paused()
def load(
    path: str | os.PathLike[str],
    state: State,
    *,
    strict: bool = True,
    ignore: Iterable[str] = (),
    rules: RulesLike = None,
    on_report: Callable[[LoadReport], object] | None = None,
    group: Group | None = None,
) -> State:
    """Loads a checkpoint into the layout that a state has, whatever layout saved it. Every rank calls it.

    Args:
        path: A checkpoint in any format, or a run's directory, which stands for the step that a resume would load.
        state: What to load into. It is changed in place where the framework allows.
        strict: If false, names that only one side has are allowed. Shapes and dtypes must always match.
        ignore: Patterns of names to leave out, in the state and in the checkpoint.
        rules: As for `save`.
        on_report: Is called with an account of what was loaded. Without it, anything surprising is logged.
        group: The ranks that load together, if not the whole job. Only they call it.

    Returns:
        The loaded state. Always use this result, since immutable arrays and numbers cannot be changed in place.

    Raises:
        NotFoundError: If there is no checkpoint at the path.
        MismatchError: If the state does not fit the checkpoint. Nothing has been changed then.
        DamagedError: If stored data is missing or fails its checksum. Some tensors may have been overwritten.
        UnsupportedFormatError: If the checkpoint is in a form that this release cannot read.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> hp.save("checkpoint", {"weight": np.ones(3), "epoch": 4})
        >>> hp.load("checkpoint", {"weight": np.zeros(3), "epoch": 0})
        {'weight': array([1., 1., 1.]), 'epoch': 4}
    """
    ranks = plain_saver(group).begin("load", path)

    def make_options() -> LoadOptions:
        return LoadOptions(strict, NameFilter(ignore), as_rules(rules))

    loaded: State
    loaded, report, run_notes = load_path(ranks, path, state, make_options)
    if on_report is not None:
        on_report(with_notes(report, run_notes))
    elif ranks.rank == 0:
        warn_of_surprises(path, report)
    return loaded


def read(path: str | os.PathLike[str], *, rules: RulesLike = None) -> Mapping[str, Any]:
    """Opens a checkpoint for looking at. This needs no framework and no other rank.

    Args:
        path: As for `load`.
        rules: `Merge` rules, for formats that do not say how their tensors were split.

    Returns:
        A mapping from each name to a whole NumPy array or a plain value. A tensor is read, and checked, each time that
        it is asked for. A `PerRank` is given as a list with each rank's value.

    Raises:
        NotFoundError: If there is no checkpoint at the path.
        DamagedError: If it is not whole. Damaged data is found only when it is asked for, and so is a step that a
            running job has pruned meanwhile.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> hp.save("checkpoint", {"model": {"bias": np.arange(3)}})
        >>> hp.read("checkpoint")["model.bias"]
        array([0, 1, 2])
    """
    with SinglePass(is_lasting=True) as reads:
        return Contents(open_joined(path, rules), reads)


def _prepare(
    saver: Saver,
    path: str | os.PathLike[str],
    state: Any,
    overwrite: bool,
    ignore: Iterable[str],
    rules: RulesLike,
    first_replica: Iterable[str],
) -> PreparedSave:
    def make_request() -> SaveRequest:
        options = SaveOptions(overwrite, NameFilter(first_replica), as_rules(rules), ignore=Ignore(NameFilter(ignore)))
        writer = CarefulWriter(open_storage(path))
        return request_save(capture(state, options.ignore), writer, options)

    return prepare_save(saver.begin("save", path), make_request)
