"""The moves that two jobs and a person can make in one run, and a model that says what each outcome should be.

The jobs are real processes, which save, resume, roll back, stall before a commit and crash. The person copies, renames,
deletes and restores steps, edits the pointer, and loses the run record. After every move, the directory is read afresh.
"""

import itertools
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field

import fsspec
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

import hyperpar as hp
from hyperpar.formats.native.manifest import MANIFEST_NAME
from hyperpar.formats.run_record import RECORD_NAME, SET_ASIDE_NAME
from hyperpar.formats.step_names import LATEST_POINTER, parse_step_name, step_name
from tests.support.puppets import Puppet

JOB_NAMES = st.sampled_from("aab")
CHOICES = st.integers(0, 7)
CRASH_POINTS = st.integers(0, 32)
SAVES = st.tuples(
    st.sampled_from([1, 2, 5, 1, 2, 0]),
    st.sampled_from([True, True, False]),
    st.sampled_from([3.0, 1.0, 2.0, 4.0, math.nan, None]),
)
"""How many steps training has advanced, whether the state is finite, and the metric."""


@dataclass(frozen=True)
class Saved:
    """One save. A person may put it under another step's name."""

    stamp: int
    step: int
    is_finite: bool
    metric: float | None


@dataclass
class Job:
    """What the rules say that a job may do."""

    puppet: Puppet
    position: int = 0
    own_step: int | None = None
    loaded_at_claim: int | None = None
    last_step: int | None = None
    claim: int | None = None
    stamps: set = field(default_factory=set)
    under_way: Saved | None = None

    @property
    def continues_run(self):
        return self.loaded_at_claim is not None


class Directory:
    """What is really in a run's directory, seen through fsspec and not through hyperpar's run code."""

    def __init__(self, url):
        self.url = url
        self.files, self.root = fsspec.url_to_fs(url, **({"use_listings_cache": False} if "://" in url else {}))
        self._stamps = {}
        self.look()

    def look(self):
        self._found = self.files.find(self.root, detail=True)
        self.names = [path.removeprefix(f"{self.root}/") for path in self._found]
        folders = [name.removesuffix(f"/{MANIFEST_NAME}") for name in self.names if name.endswith(MANIFEST_NAME)]
        self.steps = {parse_step_name(name): self._stamp(name) for name in folders if parse_step_name(name) is not None}
        self.set_aside = {self._stamp(name) for name in folders if name.startswith(SET_ASIDE_NAME)}
        claims = [re.fullmatch(rf"{RECORD_NAME}/claims/(\d+)\.json", name) for name in self.names]
        self.claim = max((int(match[1]) for match in claims if match), default=0)
        self.has_finished_moving = f"{RECORD_NAME}/claims/{self.claim:09d}.done" in self.names

    def pointed_at(self):
        if LATEST_POINTER not in self.names:
            return None
        return parse_step_name(self.files.cat_file(f"{self.root}/{LATEST_POINTER}").decode().strip())

    def contents(self, folder):
        names = [name for name in self.names if name.startswith(f"{folder}/")]
        return {name.removeprefix(f"{folder}/"): self.files.cat_file(f"{self.root}/{name}") for name in names}

    def write(self, name, data):
        self.files.makedirs(f"{self.root}/{name}".rpartition("/")[0], exist_ok=True)
        self.files.pipe_file(f"{self.root}/{name}", data)

    def delete(self, name=""):
        with suppress(FileNotFoundError):
            self.files.rm(f"{self.root}/{name}", recursive=True)

    def _stamp(self, folder):
        """Reads a checkpoint whole, unless its files are as they were when it was last read."""
        prefix = f"{self.root}/{folder}/"
        details = sorted((path, found) for path, found in self._found.items() if path.startswith(prefix))
        key = tuple((path, found["size"], found.get("ETag"), found.get("mtime")) for path, found in details)
        if key not in self._stamps:
            stored = hp.read(f"{self.url}/{folder}")
            assert stored["weight"][0] == stored["stamp"], f"{folder} is a mix of two saves"
            self._stamps[key] = stored["stamp"]
        return self._stamps[key]


class RunMachine(RuleBasedStateMachine):
    def __init__(self, url, tally):
        super().__init__()
        self.tally = tally
        self.directory = Directory(url)
        self.jobs = {}
        self.saves = {}
        self.stamps = itertools.count(1)
        self.rollbacks = set()
        self.backups = []
        self.cut = None
        """The step after which all are set aside, while a crash has left some of them unmoved."""
        self.has_meddled = False
        tally["sequences"] += 1

    def teardown(self):
        for job in self.jobs.values():
            job.puppet.kill()
        self.directory.delete()

    @initialize(
        keep=st.sampled_from([1, 2, 3, None]),
        keep_every=st.sampled_from([None, 5]),
        keep_best=st.sampled_from([1, None, 2]),
        best=st.sampled_from(["min", "max"]),
        saves=st.lists(SAVES, min_size=2, max_size=4),
    )
    def begin_run(self, saves, **options):
        self.options = options
        self.restart("a")
        self.train("a", saves)

    # What the run should look like

    def live(self):
        """The checkpoints that are not set aside, by the number in their directory's name."""
        steps = self.directory.steps.items()
        return {step: self.saves[stamp] for step, stamp in steps if self.cut is None or step <= self.cut}

    def expected_latest(self):
        """The outcome of a resume, and the step and stamp that it should give."""
        live = self.live()
        if not live:
            return ("ok", (None, None)) if self.directory.pointed_at() is None else ("DamagedError", None)
        step = max(live)
        return ("ok", (step, live[step].stamp)) if live[step].step == step else ("MismatchError", None)

    def must_keep(self, steps):
        """Retention, as the manual states it."""
        keep, keep_every, keep_best, best = map(self.options.get, ("keep", "keep_every", "keep_best", "best"))
        whole = sorted((step for step in steps if steps[step].step == step), reverse=True)
        kept = set(steps) - set(whole)
        kept |= set(whole[:keep])
        kept |= {step for step in whole if keep_every and step % keep_every == 0}
        kept |= set([step for step in whole if steps[step].is_finite][:1])
        sign = 1 if best == "min" else -1
        scored = [step for step in whole if steps[step].metric is not None and not math.isnan(steps[step].metric)]
        scored.sort(key=lambda step: (not steps[step].is_finite, sign * steps[step].metric, step))
        return kept | set(scored[: keep_best or 0])

    def has_lost_run(self, job):
        known_claim = job.loaded_at_claim if job.claim is None else job.claim
        return known_claim is not None and self.directory.claim > known_claim

    def observe(self, job=None, saved=None, cut_to=None):
        """Reads the directory after a job's or the command's move, and checks that nothing was lost in it.

        Args:
            job: The job, if it was saving.
            saved: What it was saving.
            cut_to: The step after which a new claim sets all aside.
        """
        directory = self.directory
        before, set_aside_before, claim_before = directory.steps, directory.set_aside, directory.claim
        directory.look()
        if directory.claim > claim_before:
            self.cut = min((step for step in (self.cut, cut_to) if step is not None), default=None)
        staying = {step: self.saves[stamp] for step, stamp in before.items() if self.cut is None or step <= self.cut}
        if directory.has_finished_moving and self.cut is not None:
            left = [step for step, stamp in directory.steps.items() if step > self.cut and before.get(step) == stamp]
            assert not left, f"steps {left} should have been set aside"
            self.cut = None

        prunable = set()
        is_committed = saved is not None and directory.steps.get(saved.step) == saved.stamp
        if is_committed:
            prunable = {staying[saved.step].stamp} if saved.step in staying else set()
            staying[saved.step] = saved
            older = {step: found for step, found in staying.items() if step <= saved.step}
            prunable |= {older[step].stamp for step in older.keys() - self.must_keep(older)}
            if not job.continues_run:
                prunable &= job.stamps

        assert set_aside_before <= directory.set_aside, "a step that was set aside is lost"
        for step, stamp in before.items():
            is_in_place = directory.steps.get(step) == stamp
            if step in staying and staying[step].stamp == stamp:
                assert is_in_place or stamp in prunable, f"step {step} is lost"
                self.tally["steps pruned"] += not is_in_place
            elif not is_in_place and stamp not in prunable:
                assert stamp in directory.set_aside, f"step {step} was deleted, and not set aside"
                self.tally["steps set aside"] += 1
        return is_committed

    @invariant()
    def readers_agree(self):
        outcome, expected = self.expected_latest()
        try:
            stored = hp.read(self.directory.url)
        except hp.HyperparError:
            assert outcome != "ok" or expected == (None, None)
        else:
            assert (outcome, expected) == ("ok", (stored["step"], stored["stamp"]))

    # Jobs

    def new_job(self, name):
        if name in self.jobs:
            self.jobs.pop(name).puppet.kill()
        self.jobs[name] = Job(Puppet(self.directory.url, **self.options))
        return self.jobs[name]

    def check_loaded(self, job, reply, *, is_resume=True):
        outcome, expected = self.expected_latest()
        self.tally[f"resumes: {reply.outcome}"] += 1
        assert reply.outcome == outcome, reply
        if outcome != "ok":
            return
        assert reply.value == expected, "the wrong step was loaded"
        step, stamp = expected
        warnings = "\n".join(reply.warnings)
        pointed_at = self.directory.pointed_at()
        if step is not None and pointed_at not in (None, step) and self.cut is None:
            assert ("PASSING OVER" if pointed_at > step else LATEST_POINTER) in warnings, "the step was a surprise"
        if step is not None and is_resume:
            assert ("NOT FINITE" in warnings) == (not self.saves[stamp].is_finite)
            job.own_step = step
        job.position = step or 0
        job.last_step = -1 if step is None else step
        job.loaded_at_claim = self.directory.claim
        job.claim = None

    @rule(name=JOB_NAMES)
    def restart(self, name):
        job = self.new_job(name)
        self.check_loaded(job, job.puppet.ask("resume"))

    @rule(name=JOB_NAMES)
    def resume_again(self, name):
        job = self.jobs.get(name)
        if job is not None and job.under_way is None and self.live():
            self.check_loaded(job, job.puppet.ask("resume"))

    @precondition(lambda self: self.live())
    @rule(name=JOB_NAMES)
    def start_with_load(self, name):
        job = self.new_job(name)
        self.check_loaded(job, job.puppet.ask("load"), is_resume=False)

    @rule(name=JOB_NAMES, ahead=st.integers(-2, 3), saves=st.lists(SAVES, min_size=1, max_size=3))
    def start_without_resuming(self, name, ahead, saves):
        self.new_job(name).position = max(0, max(self.live(), default=0) + ahead)
        self.train(name, saves)

    @rule(name=JOB_NAMES, saves=st.lists(SAVES, min_size=1, max_size=3))
    def train(self, name, saves):
        for save in saves:
            self.save(name, save, "save")

    @rule(name=JOB_NAMES, save=SAVES, crash_at=CRASH_POINTS)
    def crash_while_saving(self, name, save, crash_at):
        self.save(name, save, "save", crash_at)

    @rule(name=JOB_NAMES, save=SAVES)
    def stall_before_committing(self, name, save):
        self.save(name, save, "begin_save")

    @precondition(lambda self: any(job.under_way for job in self.jobs.values()))
    @rule()
    def end_stalled_saves(self):
        for name in sorted(self.jobs):
            self.end_save(self.jobs[name])

    def save(self, name, save, command, crash_at=None):
        if name not in self.jobs:
            self.restart(name)
        job = self.jobs[name]
        self.end_save(job)
        advance, is_finite, metric = save
        job.position += advance
        step = job.position
        cut_to = job.last_step if job.claim is None else None
        staying = {other: found for other, found in self.live().items() if cut_to is None or other <= cut_to}
        may_replace = step == job.own_step and (step not in staying or staying[step].step == step)
        is_in_the_way = any(other > step or (other == step and not may_replace) for other in staying)
        has_lost_run = self.has_lost_run(job)
        replaced = staying.get(step)

        inherited = replaced.metric if replaced is not None and metric is None else metric
        saved = Saved(next(self.stamps), step, is_finite, inherited)
        self.saves[saved.stamp] = saved
        claim_before = self.directory.claim
        reply = job.puppet.ask(command, step, saved.stamp, is_finite, metric, crash_at=crash_at)
        if has_lost_run or is_in_the_way:
            self.tally[f"saves: {reply.outcome}"] += 1
            assert reply.outcome in (("TakenOverError", "MismatchError") if has_lost_run else ("AlreadyExistsError",))
            self.observe()
            assert self.directory.claim == claim_before, "a save that was refused took the run over"
            return

        is_committed = self.observe(job, saved, cut_to)
        job.claim = self.directory.claim
        job.own_step = step
        if reply.outcome == "crashed":
            self.tally["saves: crashed"] += 1
            self.jobs.pop(name).puppet.kill()
        elif command == "begin_save":
            assert reply.outcome == "ok", reply
            job.under_way = saved
        else:
            self.check_saved(job, saved, replaced, reply, is_committed)

    def end_save(self, job):
        saved = job.under_way
        if saved is None:
            return
        job.under_way = None
        has_lost_run = self.has_lost_run(job)
        replaced = self.live().get(saved.step)
        reply = job.puppet.ask("end_save")
        is_committed = self.observe(job, saved)
        if has_lost_run:
            self.tally["saves: stopped at the commit"] += 1
            assert reply.outcome in ("TakenOverError", "MismatchError"), reply
            assert not is_committed
        else:
            self.check_saved(job, saved, replaced, reply, is_committed)

    def check_saved(self, job, saved, replaced, reply, is_committed):
        self.tally[f"saves: {reply.outcome}"] += 1
        if replaced is not None and replaced.is_finite and not saved.is_finite:
            assert (reply.outcome, is_committed) == ("InvalidValueError", False), reply
            return
        assert (reply.outcome, is_committed) == ("ok", True), reply
        assert any("NOT FINITE" in line for line in reply.warnings) == (not saved.is_finite)
        job.stamps.add(saved.stamp)
        if job.continues_run and not self.has_meddled:
            assert self.live().keys() == self.must_keep(self.live()), "too much is kept"

    # Rollbacks

    def rollback_target(self, choice):
        """A step of the run, and whether going back to it should work."""
        steps = sorted(self.live())
        step = steps[choice % len(steps)]
        return step, self.live()[step].step == step

    def note_rollback(self, step, reply, is_whole):
        claim_before = self.directory.claim
        self.observe(cut_to=step)
        has_acted = self.directory.claim > claim_before
        self.tally[f"rollbacks: {reply.outcome}"] += 1
        if reply.outcome != "crashed":
            assert has_acted == is_whole, reply
            assert not has_acted or max(self.directory.steps) == self.directory.pointed_at() == step
        if has_acted:
            self.rollbacks.add(step)

    @precondition(lambda self: self.live())
    @rule(name=JOB_NAMES, choice=CHOICES, crash_at=st.none() | CRASH_POINTS)
    def start_with_roll_back(self, name, choice, crash_at):
        step, is_whole = self.rollback_target(choice)
        job = self.new_job(name)
        reply = job.puppet.ask("roll_back", step, crash_at=crash_at)
        if step in self.rollbacks:
            self.tally["rollbacks: done before"] += 1
            self.check_loaded(job, reply)
            return
        self.note_rollback(step, reply, is_whole)
        if reply.outcome == "crashed":
            self.jobs.pop(name).puppet.kill()
        elif is_whole:
            self.check_loaded(job, reply)
            job.claim = self.directory.claim

    @precondition(lambda self: self.live())
    @rule(choice=CHOICES, crash_at=st.none() | CRASH_POINTS)
    def roll_back_by_command(self, choice, crash_at):
        step, is_whole = self.rollback_target(choice)
        with Puppet(self.directory.url) as person:
            reply = person.ask("command", "rollback", step, crash_at=crash_at)
            self.note_rollback(step, reply, is_whole)
            if reply.outcome == "ok" and is_whole:
                listing = json.loads(person.do("command", "inspect", "--json")[1])
                assert listing["latest_step"] == listing["values"]["step"] == step
                assert {hp.read(found["path"])["stamp"] for found in listing["set_aside"]} == self.directory.set_aside

    # A person

    def is_free(self, step):
        """Changing a directory that a job is just writing into has no outcome that could be promised."""
        return all(job.under_way is None or job.under_way.step != step for job in self.jobs.values())

    def put(self, step, contents):
        if self.is_free(step) and step not in self.directory.steps:
            for name, data in contents.items():
                self.directory.write(f"{step_name(step)}/{name}", data)

    @precondition(lambda self: self.directory.steps)
    @rule(how=st.sampled_from(["delete", "copy", "rename"]), choice=CHOICES, distance=st.integers(-4, 3))
    def meddle(self, how, choice, distance):
        steps = sorted(self.directory.steps, reverse=True)
        step = steps[choice % len(steps)]
        contents = self.directory.contents(step_name(step))
        if how != "copy" and self.is_free(step):
            self.backups.append((self.saves[self.directory.steps[step]].step, contents))
            self.directory.delete(step_name(step))
        if how != "delete":
            self.put(max(0, step + distance), contents)
        self.note_meddling(how)

    @precondition(lambda self: self.backups)
    @rule()
    def restore(self):
        self.put(*self.backups.pop())
        self.note_meddling("restore")

    @precondition(lambda self: len(self.live()) > 1 and self.directory.pointed_at() == max(self.live()))
    @rule(choice=CHOICES)
    def edit_pointer(self, choice):
        step, _ = self.rollback_target(choice)
        self.directory.write(LATEST_POINTER, f"{step_name(step)}\r\n".encode())
        self.note_meddling("edit the pointer")

    @precondition(lambda self: self.directory.claim > 2)
    @rule()
    def lose_record(self):
        """As when a run is copied to another cluster without it, so no job is running."""
        while self.jobs:
            self.jobs.popitem()[1].puppet.kill()
        self.directory.delete(RECORD_NAME)
        self.rollbacks.clear()
        self.cut = None
        self.note_meddling("lose the record")

    def note_meddling(self, how):
        self.tally[f"person: {how}"] += 1
        self.has_meddled = True
        self.directory.look()
