"""A job's hold on a run: its claim, and which steps are its own to prune. Only rank 0 has one.

It belongs to the process and not to a Checkpointer, because a program may make a new one for each save.
"""

import logging
import os
from collections.abc import Container

from hyperpar.checkpoint.continuing import Footing, run_key, take_footing
from hyperpar.errors import AlreadyExistsError, bullet_list
from hyperpar.formats.run_record import Claim
from hyperpar.runs.catalog import Catalog, Health
from hyperpar.runs.claims import check_claim, draft_claim, holds_claim, lost_run_error, try_claim
from hyperpar.runs.run import Run
from hyperpar.runs.setting_aside import finish_cut

_log = logging.getLogger("hyperpar")


class Tenure:
    """It lasts from a job's first save after a load, or its first of all, until its next resume.

    Attributes:
        claim: The job's claim, once it has one.
        continues_run: Whether the job has loaded from the run, and so may prune the steps of earlier jobs.
        saved: The fingerprint of each step that this job has saved.
        abandoned: The steps whose saves this job, or one that it followed, began and will never finish.
        pruned: The steps that it has pruned. A folder of that name may remain, with someone else's files in it.
    """

    def __init__(self, run: Run, footing: Footing | None = None) -> None:
        self.run = run
        self.catalog = Catalog(run.own)
        self.claim: Claim | None = None
        self.continues_run = footing is not None
        self.saved: dict[int, str] = {}
        self.abandoned: set[int] = set()
        self.pruned: set[int] = set()
        self._footing = footing
        self._has_cleared_the_way = False
        self._warnings: set[str] = set()

    def make_way_for(self, step: int, may_exist: bool) -> None:
        """Checks that a step may be saved. The first time, it takes the run over. A save that is refused does not.

        Args:
            step: The step.
            may_exist: Whether it is the step that was last saved or resumed from, which may be saved again.
        """
        self.run.check_is_run()
        if self.claim is not None and not holds_claim(self.run, self.claim):
            self._start_over()
        if self.claim is None:
            self.catalog.list_steps()
            self._take_claim(step, may_exist)
        if self._has_cleared_the_way:
            self.catalog.list_steps_if_due()
        else:
            self._clear_the_way(step)
        self._refuse_later_steps(step, may_exist)
        self.pruned.discard(step)

    def adopt(self, claim: Claim) -> None:
        """Takes on the claim of a rollback that this job has just finished."""
        self.claim = claim
        self.continues_run = True
        self._has_cleared_the_way = True

    def check_claim(self) -> None:
        assert self.claim is not None
        check_claim(self.run, self.claim)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            _log.warning("%s", message)

    def _start_over(self) -> None:
        """The record has gone. The directory may now hold another run, so this job prunes only its own steps."""
        self.claim = None
        self.continues_run = False
        self._footing = None
        self._has_cleared_the_way = False
        self.abandoned.clear()
        self.pruned.clear()

    def _take_claim(self, step: int, may_exist: bool) -> None:
        while self.claim is None:
            latest = self.run.record.latest_claim()
            number = 0 if latest is None else latest.number
            if self._footing is not None and number < self._footing.claim_number:
                self._start_over()
            if self._footing is not None and latest is not None and number > self._footing.claim_number:
                raise lost_run_error(self.run, latest)

            claim = draft_claim(self.run, latest, None if self._footing is None else self._footing.last_step)
            self._refuse_steps_that_stay(step, may_exist, claim)
            if try_claim(self.run, claim):
                self.claim = claim

    def _clear_the_way(self, step: int) -> None:
        """Sets aside what was committed after the step that this job loaded, since that is no longer its history."""
        assert self.claim is not None
        faults = {} if self._footing is None else self._footing.faults
        damaged = {found.step for found in faults if self.run.is_own(found)}
        # Once this save has overtaken a damaged step, that is in nobody's way. It is left for someone to repair.
        spared = {other for other in damaged if other < step}
        moved = finish_cut(self.run, self.claim, spared)
        if moved:
            listed = bullet_list(list(moved.values()))
            _log.warning("these steps came after the one that this job continues from, and are set aside:%s", listed)

        self.catalog.list_steps()
        if self._footing is None:
            self._warn_of_other_jobs_steps()
        else:
            self.abandoned = {other for other in self.catalog.steps if other > self._footing.last_step} - damaged
        self._has_cleared_the_way = True

    def _warn_of_other_jobs_steps(self) -> None:
        others = (step for step in self.catalog.steps if step not in self.saved)
        newest = next((step for step in others if self.run.own.is_committed(step)), None)
        if newest is not None:
            _log.warning(
                "%s already has steps, up to %d, that this job has neither saved nor resumed from. It will prune only "
                "its own. To continue that run, call resume first; otherwise give this job a directory of its own",
                self.run.storage.location,
                newest,
            )

    def _refuse_steps_that_stay(self, step: int, may_exist: bool, claim: Claim) -> None:
        """Looks, before a claim is made, at the steps that it would not set aside."""
        later = [other for other in self.catalog.steps if claim.cut is not None and other > claim.cut.last_step]
        self._refuse_later_steps(step, may_exist, leaving=set(later))
        first_in_the_way = step + 1 if may_exist else step
        for name in self.run.other_store_names:
            other = next(iter(self.run.other_steps(name, claim)), None)
            if other is not None and other >= first_in_the_way:
                raise self._in_the_way_error(step, self.run.stores[name].path(other))

    def _refuse_later_steps(self, step: int, may_exist: bool, leaving: Container[int] = ()) -> None:
        """Such a step would win the next resume."""
        own = self.run.own
        if own.is_link(step) and not (step in leaving and own.is_committed(step)):
            raise AlreadyExistsError(
                f"cannot save step {step}: {own.path(step)} is a link, and the save would change what it leads to. "
                "Save another step, or remove the link"
            )
        if may_exist and not own.may_replace(step) and own.is_committed(step):
            raise AlreadyExistsError(f"{own.path(step)} is already there, and its files cannot be replaced as one")
        for other in self.catalog.steps:
            if other < step:
                return
            if other in leaving or not own.is_committed(other):
                continue
            self.catalog.refresh(other)
            info = self.catalog.info(other)
            if info.health is Health.MISNAMED:
                raise AlreadyExistsError(f"cannot save step {step}: {info.fault}")
            if other > step or not may_exist:
                raise self._in_the_way_error(step, own.path(other))

    def _in_the_way_error(self, step: int, path: str) -> AlreadyExistsError:
        return AlreadyExistsError(
            f"cannot save step {step}: {path} is already there. Resume from it; or go back to an earlier step with "
            f"roll_back or {self.run.rollback_command('STEP')}; or give this run a directory of its own"
        )


_tenures: dict[tuple[str, type], Tenure] = {}


def renew_tenure(run: Run) -> Tenure:
    """Brings this job's tenure of a run up to date with what it has loaded since its last save, and returns it."""
    key = (run_key(run.storage), type(run.own))
    tenure = _tenures.get(key)
    footing = take_footing(run.storage)
    if tenure is None or (footing is not None and not _changes_nothing(tenure, footing)):
        tenure = _tenures[key] = Tenure(run, footing)
    elif footing is not None:
        tenure.continues_run = True
    tenure.run = run
    tenure.catalog.store = run.own
    return tenure


def _changes_nothing(tenure: Tenure, footing: Footing) -> bool:
    """A job that merely loads one of its own steps, as for an evaluation, needs no new claim."""
    still_has_run = tenure.claim is not None and footing.claim_number == tenure.claim.number
    return still_has_run and not footing.is_resume and not footing.faults


os.register_at_fork(after_in_child=_tenures.clear)  # a forked process is another job
