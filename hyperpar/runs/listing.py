"""Lists all of a run's steps, for `hyperpar inspect`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from hyperpar.checkpoint.step_store import SavedStep
from hyperpar.checkpoint.survey import check_data
from hyperpar.errors import HyperparError, MismatchError
from hyperpar.formats.run_record import Claim
from hyperpar.runs.catalog import Catalog, Health, StepInfo, health_by_facts
from hyperpar.runs.own_store import OwnStepStore
from hyperpar.runs.retention import best_steps
from hyperpar.runs.run import Run
from hyperpar.runs.setting_aside import set_aside_stores
from hyperpar.storage.threads import map_concurrently


@dataclass(frozen=True)
class ListedStep:
    """Its time and size are None where they are not known."""

    info: StepInfo
    path: str
    time: float | None = None
    nbytes: int | None = None


@dataclass(frozen=True)
class Listing:
    """Each list has the oldest first."""

    steps: list[ListedStep]
    set_aside: list[ListedStep]
    rollbacks: list[Claim]
    best: ListedStep | None
    """By the measure of the latest job that kept the best."""


def list_run(run: Run, faults: Mapping[SavedStep, str]) -> Listing:
    """Checks that each step's files are there, but reads the data only of those that were found damaged.

    Args:
        run: The run.
        faults: What is known to be wrong with some steps, which may be gone altogether.
    """
    claims = run.record.all_claims()
    claim = claims[-1] if claims else None
    listed = _list_store(run.own)
    for found, fault in faults.items():
        if run.is_own(found) and not any(step.path == run.path(found) for step in listed):
            listed.append(ListedStep(StepInfo(found.step, Health.DAMAGED, fault=fault), run.path(found)))
    set_aside = [step for store in set_aside_stores(run) for step in _list_store(store) if step.info.fingerprint]

    for name in run.other_store_names:
        visible = set(run.other_steps(name, claim))
        for number in run.stores[name].saved():
            other_fault = faults.get(SavedStep(number, name))
            info = StepInfo(number, Health.UNCHECKED if other_fault is None else Health.DAMAGED, fault=other_fault)
            (listed if number in visible else set_aside).append(ListedStep(info, run.stores[name].path(number)))

    cut = run.unfinished_cut(claim)
    steps: list[ListedStep] = []
    for step in sorted(listed, key=lambda step: step.info.step):
        is_being_set_aside = cut is not None and step.info.step > cut.last_step and step.info.is_whole
        (set_aside if is_being_set_aside else steps).append(step)
    rollbacks = [claim for claim in claims if claim.rollback_to is not None]
    return Listing(steps, set_aside, rollbacks, _best(steps))


def _list_store(store: OwnStepStore) -> list[ListedStep]:
    catalog = Catalog(store)

    def describe(step: int) -> ListedStep:
        return _describe(store, catalog.info(step))

    steps = sorted(store.begun())
    return map_concurrently(describe, steps) if store.storage.remote else [describe(step) for step in steps]


def _describe(store: OwnStepStore, info: StepInfo) -> ListedStep:
    time = _modification_time(store, info.step) if info.facts is None else info.facts.time
    nbytes = None if info.facts is None else info.facts.nbytes
    was_found_damaged = info.health is Health.DAMAGED
    if info.is_whole or was_found_damaged:
        try:
            reader = store.open(info.step)
            reader.check_files()
            if was_found_damaged:
                check_data(reader)
        except HyperparError as error:
            health = Health.MISNAMED if isinstance(error, MismatchError) else Health.DAMAGED
            info = replace(info, health=health, fault=str(error))
        else:
            info = replace(info, health=health_by_facts(info.facts), fault=None)
            metadata = reader.metadata
            nbytes = sum(tensor.nbytes for name, tensor in metadata.tensors.items() if name not in metadata.ties)
    return ListedStep(info, store.path(info.step), time, nbytes)


def _modification_time(store: OwnStepStore, step: int) -> float | None:
    folder, name = store.marker(step)
    if not folder.remote:
        with suppress(OSError):
            return os.path.getmtime(folder.path(name))
    return None


def _best(steps: list[ListedStep]) -> ListedStep | None:
    whole = {step.info.step: step for step in steps if step.info.is_whole and step.info.facts is not None}
    directions = [step.info.facts.best for step in whole.values() if step.info.facts and step.info.facts.best]
    best = best_steps((step.info for step in whole.values()), 1, directions[-1]) if directions else []
    return whole[best[0]] if best else None
