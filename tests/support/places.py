"""Every kind of place in which a state may hold a value."""

from argparse import Namespace
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

import hyperpar as hp
from tests.support.holder import Holder


@dataclass
class Fields:
    value: Any


def _contents(value):
    return {"weight": np.ones(1), "value": value}


# For each place: what puts a value there, and what takes it out again.
PLACES = {
    "top": (lambda value: value, lambda placed: placed),
    "list": (lambda value: [value], lambda placed: placed[0]),
    "beside a tensor": (lambda value: [np.ones(1), value], lambda placed: placed[1]),
    "dict": (lambda value: {"value": value}, lambda placed: placed["value"]),
    "deque": (lambda value: deque([value], 3), lambda placed: placed[0]),
    "dataclass": (Fields, lambda placed: placed.value),
    "namespace": (lambda value: Namespace(value=value), lambda placed: placed.value),
    "state_dict": (lambda value: Holder(_contents(value)), lambda placed: placed.value["value"]),
    "per_rank": (lambda value: hp.PerRank(_contents(value)), lambda placed: placed.value["value"]),
}


def load_with_report(path, state, **options):
    reports = []
    return hp.load(path, state, on_report=reports.append, **options), reports[0]


def assert_same(loaded, saved):
    assert (type(loaded), repr(loaded)) == (type(saved), repr(saved))
    assert loaded == saved


def assert_comes_back(path, saved, other):
    """Saves a value in every place, and loads it over `other`, into None, and into a list that is empty."""
    hp.save(path, {name: place(saved) for name, (place, _) in PLACES.items()})
    for fresh in (other, None):
        loaded, report = load_with_report(path, {name: place(fresh) for name, (place, _) in PLACES.items()})
        for name, (_, take) in PLACES.items():
            assert_same(take(loaded[name]), saved)
        assert report.notes == ()

    target = {name: place(other) for name, (place, _) in PLACES.items()} | {"list": [], "beside a tensor": []}
    loaded = hp.load(path, target)
    assert_same(loaded["list"][0], saved)
    assert_same(loaded["beside a tensor"][1], saved)
