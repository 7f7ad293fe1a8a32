"""Saves a run's checkpoints as it goes, and resumes it."""

import logging
import operator
import os
import signal
import time
from collections.abc import Iterable
from numbers import Real
from types import TracebackType
from typing import Any, Literal, TypeVar

import msgspec

from hyperpar.checkpoint.api import warn_of_surprises
from hyperpar.checkpoint.foreign import format_named
from hyperpar.checkpoint.loading.load import LoadOptions
from hyperpar.checkpoint.loading.report import LoadReport
from hyperpar.checkpoint.names import NameFilter
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.run.resuming import Resumed, StartingPoint, resume_newest, start_from
from hyperpar.checkpoint.run.retention import Retention
from hyperpar.checkpoint.run.steps import Steps
from hyperpar.checkpoint.run.termination import TerminationListener
from hyperpar.checkpoint.saving import pending
from hyperpar.checkpoint.saving.save import SaveOptions
from hyperpar.errors import AlreadyExistsError, InvalidValueError, MismatchError
from hyperpar.platform import lifecycle
from hyperpar.rules import RulesLike, as_rules
from hyperpar.storage import Storage, open_storage

State = TypeVar("State")
_log = logging.getLogger("hyperpar")
_MAX_STEP = 2**62
_ON_SIGTERM = ("exit", "continue", None)


class Checkpointer:
    """A directory with a checkpoint for each saved step. Every rank makes one, and calls its methods together.

    Args:
        keep: How many of the newest checkpoints to keep; by default, all.
        keep_every: Also keep the steps that are multiples of this.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` saves once this long has passed since the last save.
        on_sigterm: What `maybe_save` does once any rank has had SIGTERM: save and `"exit"`, or save, set
            `stop_requested` and `"continue"`. None leaves the signal alone.
        check_every: The ranks compare clocks and signals at multiples of this step, in one small collective.
        rules: How the state's tensors relate to the stored ones, for saving and resuming.
        first_replica: As for `save`.
        naming: Keep the run as `torch.save` files under these Cosmos names.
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
    ) -> None:
        if on_sigterm not in _ON_SIGTERM:
            raise InvalidValueError(f"on_sigterm must be one of {_ON_SIGTERM}, found {on_sigterm!r}")
        if every_seconds is not None and not (isinstance(every_seconds, Real) and every_seconds > 0):
            raise InvalidValueError(f"every_seconds must be a number above 0, found {every_seconds!r}")
        self._steps = _steps(open_storage(directory), naming)
        self._retention = Retention(_count("keep", keep), _count("keep_every", keep_every))
        self._every_steps, self._every_seconds = _count("every_steps", every_steps), every_seconds
        self._check_every = _integer("check_every", check_every, 1)
        self._rules, self._first_replica = as_rules(rules), NameFilter(first_replica)
        self._on_sigterm, self._listener = on_sigterm, TerminationListener()
        self._damaged: set[int] = set()
        self._own_step: int | None = None
        self._saved_at = time.monotonic()
        self.stop_requested = False
        """Becomes true at the same step on every rank, once the checkpoint that SIGTERM asked for is durable."""

    def save(self, step: int, state: Any, *, wait: bool = False) -> None:
        """Returns once the state may change; with `wait`, once the checkpoint is durable."""
        ranks = pending.settled_ranks()
        step = ranks.together(lambda: self._checked_step(step, look=ranks.rank == 0))
        damaged = frozenset(self._damaged)

        def publish() -> None:
            self._steps.point_at(step)
            self._retention.prune(self._steps, step, damaged)

        replaces = (step == self._own_step and self._steps.replaces_atomically) or step in damaged
        options = SaveOptions(replaces, self._first_replica, self._rules, step, publish)
        save = self._steps.begin_save(ranks, step, state, options)
        self._own_step, self._saved_at = step, time.monotonic()
        self._damaged.discard(step)
        if wait:
            save.run()
        else:
            pending.start_in_background(save)

    def maybe_save(self, step: int, state: Any) -> bool:
        """Call it after every step. Saves if an interval is up or SIGTERM has come, and says whether it did."""
        step = _integer("step", step, 0)
        if self._on_sigterm is not None:
            self._listener.listen()
        is_due = self._every_steps is not None and step % self._every_steps == 0
        time_is_up, stopping = self._confer(step) if step % self._check_every == 0 else (False, False)
        saves = stopping or ((is_due or time_is_up) and step != self._own_step)
        if saves and step == self._own_step and not self._steps.replaces_atomically:
            self.wait()
        elif saves:
            self.save(step, state, wait=stopping)
        lifecycle.run.is_cut_short = stopping
        if stopping:
            self.stop_requested, self._listener.received = True, False
            if self._on_sigterm == "exit":
                raise SystemExit(128 + signal.SIGTERM)
        return saves

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its failure on every rank."""
        pending.finish()

    def resume(
        self,
        state: State,
        *,
        start: str | os.PathLike[str] | StartingPoint | None = None,
        strict: bool = True,
        ignore: Iterable[str] = (),
    ) -> Resumed[State]:
        """Loads the newest checkpoint that is whole. It is an error if there are some, and none is.

        Args:
            start: Where the weights come from while this run has no checkpoint.
            strict: As for `load`, for this run's own checkpoints.
            ignore: Likewise.
        """
        ranks = pending.settled_ranks()
        options = LoadOptions(strict, NameFilter(ignore), rules=self._rules)
        resumed = resume_newest(ranks, self._steps, state, options, self._damaged)
        self._own_step = None if resumed is None else resumed.step
        if resumed is None and start is not None:
            point = start if isinstance(start, StartingPoint) else StartingPoint(start)
            if self._rules and point.rules is None:
                raise InvalidValueError(
                    f"this run has rules, and whether {os.fspath(point.path)} was saved with them cannot be told; "
                    "pass start=StartingPoint(path, rules=...), with the same rules, others, or []"
                )
            resumed = start_from(ranks, self._steps, point, state)
        self._saved_at = time.monotonic()
        if resumed is None:
            return Resumed(None, state, LoadReport())
        if ranks.rank == 0:
            warn_of_surprises(resumed.path, resumed.report)
        return resumed

    def close(self) -> None:
        """Waits, and lets SIGTERM have its usual effect again."""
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
        if self._listener.received:  # it is about to end the process, before any traceback is shown
            _log.error("SIGTERM came, but the loop or its save failed", exc_info=error)
        try:
            # The other ranks may not be leaving, so no collective is safe.
            lifecycle.settle(crashed=not (isinstance(error, SystemExit) and error.code in (0, None)))
        finally:
            self._listener.stop()

    def _checked_step(self, step: int, look: bool) -> int:
        """A later step from another run would win the next resume."""
        step = _integer("step", step, 0)
        if look:
            self._steps.check_is_run()
        for other in self._steps.begun() if look else ():
            is_in_the_way = other > step or other == step != self._own_step
            if is_in_the_way and other not in self._damaged and self._steps.is_committed(other):
                raise AlreadyExistsError(
                    f"cannot save step {step}: {self._steps.path(other)} is already there. Resume from it, or give "
                    "this run a directory of its own"
                )
        return step

    def _confer(self, step: int) -> tuple[bool, bool]:
        """Whether any rank's time is up, and whether any has had SIGTERM. A save that has ended is settled too."""
        time_is_up = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        own = (step, time_is_up, self._listener.received and not self.stop_requested, pending.is_ready_to_finish())
        messages = set(pending.job_ranks().gather(msgspec.msgpack.encode(own)))
        steps, times, signals, ready = zip(*map(msgspec.msgpack.decode, messages), strict=True)
        if len(set(steps)) > 1:
            raise MismatchError(f"the ranks are at different steps: {sorted(set(steps))}; pass the same step on all")
        if all(ready):
            self.wait()
        return any(times), any(signals)


def _steps(storage: Storage, naming: CosmosNaming | None) -> Steps:
    if naming is None:
        return Steps(storage)
    keep_run = format_named("cosmos")._keep_run
    if keep_run is None or not isinstance(naming, CosmosNaming):
        raise InvalidValueError(f"naming must be a hyperpar.checkpoint.naming.CosmosNaming, found {naming!r:.60}")
    return keep_run(storage, naming)


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else _integer(name, value, 1)


def _integer(name: str, value: int, least: int) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= _MAX_STEP:
            return number
    except TypeError:
        pass
    raise InvalidValueError(f"{name} must be an integer, {least} or more; found {value!r:.60}")
