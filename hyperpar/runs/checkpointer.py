"""Saves a run's checkpoints as it goes, and resumes it."""

import logging
import operator
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from types import TracebackType
from typing import Any, Literal, TypeVar

import msgspec

from hyperpar.checkpoint.garbage_collection import garbage_collection_paused
from hyperpar.checkpoint.loading.report import LoadReport, warn_of_surprises
from hyperpar.checkpoint.loading.request import LoadOptions
from hyperpar.checkpoint.saving.committing import write_and_commit
from hyperpar.checkpoint.saving.preparing import prepare_save
from hyperpar.checkpoint.saving.request import SaveOptions
from hyperpar.checkpoint.saving.saver import Saver
from hyperpar.errors import InvalidValueError, MismatchError
from hyperpar.formats.cosmos.naming import CosmosNaming
from hyperpar.platform import Group, lifecycle
from hyperpar.rules import RulesLike, as_rules
from hyperpar.runs.notices import NoticeListener
from hyperpar.runs.resuming import Resumed, resume_newest
from hyperpar.runs.retention import Retention
from hyperpar.runs.run import open_run
from hyperpar.runs.starting import StartingPoint, start_from
from hyperpar.state.names import NameFilter
from hyperpar.storage import open_storage

State = TypeVar("State")
_log = logging.getLogger("hyperpar")
_MAX_STEP = 2**62
_ON_SIGTERM = ("exit", "continue", None)


class _Status(msgspec.Struct, frozen=True, array_like=True):
    """What a rank tells the others in `maybe_save`."""

    step: int
    time_is_up: bool
    notice: int
    save_has_ended: bool


class Checkpointer:
    """A directory with a checkpoint for each saved step. Every rank makes one, and all call its methods together.

    Args:
        directory: The run's directory, on storage that the ranks share, or its URL.
        keep: How many of the newest checkpoints to keep. By default, all are kept.
        keep_every: Also keep the steps that are multiples of this.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` saves once this long has passed since the last save.
        on_sigterm: What `maybe_save` does once any rank has had a notice of pre-emption: SIGTERM, SIGUSR1, SIGUSR2 or
            SIGHUP. With `"exit"`, it saves and ends the process. With `"continue"`, it saves and sets
            `stop_requested`. None leaves all signals alone.
        check_every: The ranks compare clocks and signals at multiples of this step, in one small collective.
        rules: How the state's tensors relate to the stored ones, for saving and resuming.
        first_replica: As for `hyperpar.save`.
        naming: Keep the run as `torch.save` files under these Cosmos names.
        group: The ranks that share this run, if not the whole job. Only they make the Checkpointer.

    Attributes:
        stop_requested: Becomes true at the same step on every rank, once the checkpoint that a notice asked for is
            durable.

    Raises:
        InvalidValueError: If an argument is out of range.

    Examples:
        >>> import numpy as np
        >>> import hyperpar as hp
        >>> def train(last_step):
        ...     with hp.Checkpointer("run", keep=2, every_steps=10) as checkpoints:
        ...         resumed = checkpoints.resume({"weight": np.zeros(2)})
        ...         state = resumed.state
        ...         for step in range((resumed.step or 0) + 1, last_step + 1):
        ...             state["weight"] += 1
        ...             checkpoints.maybe_save(step, state)
        ...     return resumed.step, state["weight"]
        >>> train(25)
        (None, array([25., 25.]))
        >>> train(40)
        (20, array([40., 40.]))
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        on_sigterm: Literal["exit", "continue"] | None = "exit",
        check_every: int = 1,
        rules: RulesLike = None,
        first_replica: Iterable[str] = (),
        naming: CosmosNaming | None = None,
        group: Group | None = None,
    ) -> None:
        if on_sigterm not in _ON_SIGTERM:
            raise InvalidValueError(f"on_sigterm must be one of {_ON_SIGTERM}, found {on_sigterm!r}")
        if every_seconds is not None and not (isinstance(every_seconds, Real) and every_seconds > 0):
            raise InvalidValueError(f"every_seconds must be a number above 0, found {every_seconds!r}")
        if naming is not None and group is not None:
            raise InvalidValueError("Cosmos names describe the whole job's ranks; pass either naming= or group=")
        self._storage = open_storage(directory)
        self._run = open_run(self._storage, naming)
        self._saver = Saver(group, self._storage.location)
        self._retention = Retention(_optional_count("keep", keep), _optional_count("keep_every", keep_every))
        self._every_steps = _optional_count("every_steps", every_steps)
        self._every_seconds = every_seconds
        self._check_every = _integer("check_every", check_every, least=1)
        self._rules = as_rules(rules)
        self._first_replica = NameFilter(first_replica)
        self._on_sigterm = on_sigterm
        self._damaged: set[int] = set()
        # The step that was last saved or resumed from. Only that one may be saved again.
        self._own_step: int | None = None
        self._saved_at = time.monotonic()
        self.stop_requested = False
        has_interval = every_steps is not None or every_seconds is not None
        self._listener = NoticeListener(is_enabled=on_sigterm is not None, expects_polls=has_interval)
        self._listener.listen()

    @lifecycle.slow_work()
    @garbage_collection_paused()
    def save(self, step: int, state: Any, *, wait: bool = False) -> None:
        """Saves a step. It returns as soon as the state may change, and writes in the background.

        Only `maybe_save` saves in answer to a notice. In a loop that never calls it, a notice lets the save that is
        under way finish, and then ends the process.

        Args:
            step: The number of updates that training has made.
            state: As for `hyperpar.save`.
            wait: Whether to return only once the checkpoint is durable. The state is then not copied.

        Raises:
            AlreadyExistsError: If the directory has this step, or a later one, from another job.
            HyperparError: If this Checkpointer's last save failed, or for whatever `hyperpar.save` would raise.
        """
        self._listener.listen()
        ranks = self._saver.begin("save", self._storage)

        def check_step() -> int:
            checked = _integer("step", step, least=0)
            if ranks.rank == 0:
                self._run.check_may_save(checked, self._own_step, self._damaged)
            return checked

        step = ranks.together(check_step)
        request = self._run.own.request_save(ranks, step, state, self._save_options(step))
        prepared = prepare_save(ranks, lambda: request)
        self._own_step = step
        self._saved_at = time.monotonic()
        self._damaged.discard(step)
        if wait:
            write_and_commit(prepared)
        else:
            self._saver.start(prepared, self._storage.location)
        self._listener.note_save()

    def maybe_save(self, step: int, state: Any) -> bool:
        """Saves if an interval is up, or if a notice has come. Call it after every step.

        Args:
            step: As for `save`.
            state: As for `save`.

        Returns:
            Whether it saved.

        Raises:
            SystemExit: After the save that a notice asked for, if `on_sigterm` is `"exit"`.
            MismatchError: If the ranks are at different steps.
            HyperparError: If a background save has failed, or for whatever `save` would raise.
        """
        step = _integer("step", step, least=0)
        self._listener.poll()
        time_is_up, notice = self._confer(step) if step % self._check_every == 0 else (False, 0)
        must_stop = notice != 0
        is_due = time_is_up or (self._every_steps is not None and step % self._every_steps == 0)
        is_saved_already = step == self._own_step
        saves = must_stop or (is_due and not is_saved_already)
        if saves and is_saved_already and not self._run.own.replaces_atomically:
            self.wait()
        elif saves:
            self.save(step, state, wait=must_stop)

        lifecycle.run.is_cut_short = must_stop
        if must_stop:
            self.stop_requested = True
            self._listener.answer(notice, exits=self._on_sigterm == "exit")
        return saves

    def wait(self) -> None:
        """Waits until this Checkpointer's last save is durable, and any that another began in the same directory.

        Raises:
            HyperparError: On every rank, if its save failed on any, or that of a Checkpointer of the same directory
                which the program no longer has.
        """
        self._saver.finish()

    @garbage_collection_paused()
    def resume(
        self,
        state: State,
        *,
        start: str | os.PathLike[str] | StartingPoint | None = None,
        strict: bool = True,
        ignore: Iterable[str] = (),
    ) -> Resumed[State]:
        """Loads the newest checkpoint that is whole. If the run has none yet, the state stays as it is.

        Args:
            state: What to load into, as for `hyperpar.load`.
            start: What to load while the run has no checkpoint. If you pass a path, hyperpar loads its weights into
                `state["model"]`. A `StartingPoint` gives more choices.
            strict: As for `hyperpar.load`. It applies to the run's own checkpoints, not to `start`.
            ignore: Likewise.

        Returns:
            The step and the loaded state.

        Raises:
            DamagedError: If the run has had checkpoints, and none is whole.
            MismatchError: If the state does not fit the newest checkpoint.
        """
        self._listener.listen()
        if start is not None and not isinstance(start, StartingPoint):
            start = StartingPoint(start)
        start_paths = [] if start is None else [start.path]
        ranks = self._saver.begin("load", self._storage, *start_paths)
        options = LoadOptions(strict, NameFilter(ignore), self._rules)
        resumed = resume_newest(ranks, self._run, state, options, self._damaged)
        self._own_step = None if resumed is None else resumed.step
        if resumed is None and start is not None:
            self._check_start_has_rules(start)
            resumed = start_from(ranks, self._run, start, state)
        self._saved_at = time.monotonic()
        if resumed is None:
            return Resumed(None, state, LoadReport())
        if ranks.rank == 0:
            warn_of_surprises(resumed.path, resumed.report)
        return resumed

    def close(self) -> None:
        """Waits as `wait` does, and lets signals have their usual effect again. The end of a `with` block calls it."""
        try:
            self.wait()
        finally:
            self._listener.stop()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
            return
        if self._listener.notice:  # it is about to end the process, before any traceback is shown
            _log.error("a notice of pre-emption came, but the loop or its save failed", exc_info=error)
        is_clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
        try:
            self._saver.leave(crashed=not is_clean_exit)
        finally:
            self._listener.stop()

    def _save_options(self, step: int) -> SaveOptions:
        # The save must not keep this Checkpointer alive, or its successor would never inherit the save's failure.
        store = self._run.own
        retention = self._retention
        damaged = frozenset(self._damaged)

        def after_commit() -> None:
            store.point_at(step)
            retention.prune(store, step, damaged)

        overwrite = step in damaged or (step == self._own_step and store.replaces_atomically)
        return SaveOptions(overwrite, self._first_replica, self._rules, step, after_commit)

    def _check_start_has_rules(self, start: StartingPoint) -> None:
        if self._rules and start.rules is None:
            raise InvalidValueError(
                f"this run has rules, and whether {os.fspath(start.path)} was saved with them cannot be told; "
                "pass start=StartingPoint(path, rules=...), with the same rules, others, or []"
            )

    def _confer(self, step: int) -> tuple[bool, int]:
        """Whether any rank's time is up, and any rank's notice or 0. A save that has ended is settled too."""
        seconds_since_save = time.monotonic() - self._saved_at
        own = _Status(
            step=step,
            time_is_up=self._every_seconds is not None and bool(seconds_since_save >= self._every_seconds),
            notice=0 if self.stop_requested else self._listener.notice,
            save_has_ended=self._saver.is_ready_to_finish(),
        )
        distinct = set(self._saver.ranks().gather(msgspec.msgpack.encode(own)))
        statuses = [msgspec.msgpack.decode(message, type=_Status) for message in distinct]
        steps = sorted({status.step for status in statuses})
        if len(steps) > 1:
            raise MismatchError(f"the ranks are at different steps: {steps}; pass the same step on all")
        if all(status.save_has_ended for status in statuses):
            self.wait()
        return any(status.time_is_up for status in statuses), max(status.notice for status in statuses)


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else _integer(name, value, least=1)


def _integer(name: str, value: int, *, least: int) -> int:
    """Accepts whatever can serve as an index, such as a NumPy integer, but not True or False."""
    with suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and least <= number <= _MAX_STEP:
            return number
    raise InvalidValueError(f"{name} must be an integer, {least} or more; found {value!r:.60}")
