"""Objects that give their own state, and classes that a program teaches hyperpar."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import InvalidValueError
from hyperpar.state import Branch, kinds, register_kind


@pytest.fixture(autouse=True)
def _forget_registered_kinds(monkeypatch):
    monkeypatch.setattr(kinds, "_registered", {})


class Cursor:
    def __init__(self, line=0):
        self.line = line


class CursorWithStateDict(Cursor):
    def state_dict(self):
        return {"line": self.line}

    def load_state_dict(self, state):
        self.line = state["line"]


class CursorWithGetState(Cursor):
    def get_state(self):
        return self.line

    def set_state(self, state):
        self.line = state


def expand_cursor(cursor):
    return Branch(vars(cursor), lambda loaded: type(cursor)(**loaded))


def test_each_remedy_for_an_unknown_object_works(tmp_path):
    with pytest.raises(InvalidValueError, match=r"cursor: found a .*Cursor.*state_dict.*register_kind.*ignore="):
        hp.save(tmp_path / "refused", {"cursor": Cursor(7)})

    hp.save(tmp_path / "stateful", {"cursor": CursorWithStateDict(7)})
    assert hp.load(tmp_path / "stateful", {"cursor": CursorWithStateDict()})["cursor"].line == 7

    hp.save(tmp_path / "ignored", {"cursor": Cursor(7), "step": 1}, ignore=["cursor"])
    loaded = hp.load(tmp_path / "ignored", {"cursor": Cursor(3), "step": 0}, ignore=["cursor"])
    assert (loaded["cursor"].line, loaded["step"]) == (3, 1)

    register_kind(Cursor, expand_cursor)
    hp.save(tmp_path / "taught", {"cursor": Cursor(7)})
    assert hp.load(tmp_path / "taught", {"cursor": Cursor()})["cursor"].line == 7


def test_the_nearest_and_latest_registration_counts(tmp_path):
    register_kind(CursorWithStateDict, lambda cursor: Branch({"old": 1}, lambda loaded: cursor))
    register_kind(CursorWithStateDict, lambda cursor: Branch({"new": 1}, lambda loaded: cursor))
    register_kind(Cursor, expand_cursor)
    hp.save(tmp_path, {"near": CursorWithStateDict(), "inherited": CursorWithGetState()})
    assert list(hp.read(tmp_path)) == ["near.new", "inherited.line"]


@pytest.mark.parametrize(("cls", "expand"), [(dict, expand_cursor), (Cursor(), expand_cursor), (Cursor, None)])
def test_a_registration_that_could_not_work_is_refused(cls, expand):
    with pytest.raises(InvalidValueError, match="register_kind expects"):
        register_kind(cls, expand)


def test_a_taught_class_keeps_its_names_although_it_is_built_in(tmp_path):
    register_kind(Path, lambda path: Branch({"text": str(path)}, lambda loaded: Path(loaded["text"])))
    register_kind(deque, lambda queue: Branch({"items": list(queue)}, lambda new: deque(new["items"])), grows=True)
    state = {"paths": [Path("a")], "queues": [deque([1])]}
    hp.save(tmp_path, state)
    assert list(hp.read(tmp_path)) == ["paths.0.text", "queues.0.items"]
    assert hp.load(tmp_path, {"paths": [Path()], "queues": [deque()]}) == state


@pytest.mark.parametrize("line", [7, b"opaque", np.arange(3), {"seen": [np.ones(1)], "at": (1, 2)}], ids=repr)
def test_an_object_with_get_state_takes_any_state(tmp_path, line):
    hp.save(tmp_path, {"shared": CursorWithGetState(line), "own": hp.PerRank(CursorWithGetState(line))})
    cursors = [CursorWithGetState(None), CursorWithGetState(None)]
    hp.load(tmp_path, {"shared": cursors[0], "own": hp.PerRank(cursors[1])})
    assert [repr(cursor.line) for cursor in cursors] == [repr(line)] * 2


def test_a_dataclass_with_get_state_is_still_stored_by_its_fields(tmp_path):
    @dataclass
    class Position(CursorWithGetState):
        line: int

    hp.save(tmp_path, {"position": Position(7)})
    assert dict(hp.read(tmp_path)) == {"position.line": 7}


def test_a_get_state_that_wants_arguments_means_something_else(tmp_path):
    class Machine(CursorWithGetState):
        def get_state(self, name):
            return name

    with pytest.raises(InvalidValueError, match=r"found a .*Machine"):
        hp.save(tmp_path, {"machine": Machine()})
