"""Each step of a save and of a load is a value, which can be built and printed with no storage and no other rank."""

import dataclasses

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename, Transpose
from hyperpar.layout import Box
from hyperpar.metadata import Container, Metadata, NativeOptimizer, Origin, ProcessStates, StoredTensor, renamed
from hyperpar.reshard.census import Region, take_census
from hyperpar.reshard.holdings import describe_holdings
from hyperpar.reshard.matching import match
from hyperpar.reshard.read_plan import plan_reads
from hyperpar.reshard.write_plan import plan_writes
from hyperpar.rules import as_rules
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.capture import capture, saved_leaves
from hyperpar.state.completion import complete
from hyperpar.state.names import NO_NAMES
from tests.support.shards import rows

MATRIX = np.arange(24, dtype="float32").reshape(4, 6)
RULES = as_rules([Transpose("model.kernel"), Rename("kernel", "weight")])


class Holder:
    """Counts the calls that a user's object gets."""

    def __init__(self, contents):
        self.contents = contents
        self.reads = 0
        self.writes = 0

    def state_dict(self):
        self.reads += 1
        return self.contents

    def load_state_dict(self, contents):
        self.writes += 1
        self.contents = contents


def steps_of_a_save(rank):
    """The values that one of two ranks makes on its way from a state to a write plan."""
    states = [{"model": {"kernel": rows(MATRIX, each, 2), "bias": MATRIX[0].copy()}, "epoch": 3} for each in range(2)]
    captures = [capture(state) for state in states]
    leaves = [saved_leaves(captured) for captured in captures]
    stored = [stored_leaves(own, RULES)[0] for own in leaves]
    census = take_census([describe_holdings(own.tensors) for own in stored], NO_NAMES)
    return captures[rank], leaves[rank], stored[rank], census, plan_writes(census, rank, 2)


def steps_of_a_load(state):
    """The values on the way from a state to a read plan, for a checkpoint that exists only as metadata."""
    metadata = Metadata(
        format="imaginary",
        location="nowhere",
        tensors={"model.weight": StoredTensor((6, 4), "float32"), "log.losses": StoredTensor((5,), "float64")},
        values={"epoch": 3},
        origins={"log.losses": Origin([("dict", "log"), ("dict", "losses")], "numpy")},
    )
    completed = complete(capture(state), metadata)
    matched = match(completed, metadata, RULES)
    return metadata, completed, matched, plan_reads(completed.leaves, matched)


def target_of_a_load():
    return {"model": {"kernel": rows(np.zeros_like(MATRIX), 1, 2)}, "log": Holder({}), "epoch": 0, "extra": np.ones(1)}


def test_a_save_is_planned_step_by_step():
    captured, leaves, stored, census, plan = steps_of_a_save(rank=1)
    assert captured.platform_name() == "numpy"
    assert (list(leaves.tensors), leaves.values) == (["model.kernel", "model.bias"], {"epoch": 3})
    assert {name: view.shape for name, view in stored.tensors.items()} == {"model.weight": (6, 4), "model.bias": (6,)}
    left = Box((0, 0), (6, 2))
    right = Box((0, 2), (6, 2))
    assert {family.names[0]: family.regions for family in census.families} == {
        "model.weight": [Region(left, (0,)), Region(right, (1,))],
        "model.bias": [Region(Box((0,), (6,)), (0, 1))],
    }
    assert [tile.box for tile in plan.written if tile.name == "model.weight"] == [right]

    other_plan = steps_of_a_save(rank=0)[-1]
    assert (other_plan.tensors, other_plan.tilings) == (plan.tensors, plan.tilings)
    written = sorted(tile.name for tile in [*plan.written, *other_plan.written])
    assert written == ["model.bias", "model.weight", "model.weight"]
    assert [tile.name for tile in [*plan.only_hashed, *other_plan.only_hashed]] == ["model.bias"]


def test_a_load_is_planned_step_by_step_and_changes_nothing():
    state = target_of_a_load()
    _, completed, matched, plan = steps_of_a_load(state)
    assert completed.leaves.tensors["log.losses"].shape == (5,)
    assert matched.used == {"model.weight", "log.losses", "epoch"}
    assert (list(matched.missing), list(matched.problems)) == (["extra"], [])
    assert list(plan.stored_boxes()) == [("model.weight", Box((0, 2), (6, 2))), ("log.losses", Box((0,), (5,)))]
    assert (state["log"].contents, state["log"].writes, state["epoch"]) == ({}, 0, 0)


def test_every_step_can_be_printed_and_is_frozen():
    for value in (*steps_of_a_save(rank=0), *steps_of_a_load(target_of_a_load())):
        assert "model.kernel" in repr(value) or "model.weight" in repr(value)
        for field in dataclasses.fields(value):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(value, field.name, None)


def test_printed_plans_show_values_and_not_objects():
    for plan in (steps_of_a_save(rank=0)[-1], steps_of_a_load(target_of_a_load())[-1]):
        assert " object at 0x" not in repr(plan)


def counted_state(fill):
    inner = Holder({"scale": np.full(2, fill)})
    model = Holder({"kernel": MATRIX * fill, "inner": inner})
    sampler = Holder({"position": fill})
    log = Holder({"losses": [np.ones(2)] * fill})
    return {"model": model, "sampler": hp.PerRank(sampler), "log": log}, [model, inner, sampler, log]


def calls(holders):
    return [(holder.reads, holder.writes) for holder in holders]


@pytest.mark.parametrize("rules", [(), RULES], ids=["plain", "rules"])
@pytest.mark.parametrize("verb", ["save", "save_async", "Checkpointer"])
def test_state_dict_runs_once_for_each_save_and_load(tmp_path, verb, rules):
    state, saved = counted_state(1)
    target, loaded = counted_state(0)
    if verb == "Checkpointer":
        with hp.Checkpointer(tmp_path, rules=rules) as checkpoints:
            checkpoints.save(1, state)
            checkpoints.resume(target)
    else:
        getattr(hp, verb)(tmp_path, state, rules=rules)
        hp.load(tmp_path, target, rules=rules)
    assert calls(saved) == [(1, 0)] * 4
    assert calls(loaded) == [(1, 1)] * 4
    assert np.array_equal(target["model"].contents["kernel"], MATRIX)


@pytest.mark.parametrize("rules", [(), RULES], ids=["plain", "rules"])
@pytest.mark.parametrize("stored", ["a whole state", "the weights alone", "everything"])
def test_state_dict_runs_once_in_a_start(tmp_path, stored, rules):
    hp.save(tmp_path / "whole", counted_state(1)[0], rules=rules)
    hp.convert(tmp_path / "whole", tmp_path / "alone", select="model")
    path = tmp_path / ("alone" if stored == "the weights alone" else "whole")
    target, holders = counted_state(0)
    start = hp.StartingPoint(path, rules=rules, everything=stored == "everything")
    hp.Checkpointer(tmp_path / "run").resume(target, start=start)
    rest = (1, 1) if stored == "everything" else (0, 0)
    assert calls(holders) == [(1, 1), (1, 1), rest, rest]
    assert np.array_equal(target["model"].contents["kernel"], MATRIX)


FIELDS_WITHOUT_NAMES = {
    "format": "imaginary",
    "location": "nowhere",
    "step": 7,
    "details": {"version": 2},
    "fingerprint": "abc",
    "unchecked": "It has no checksums.",
    "unread": ("an item",),
    "notes": ("a guess",),
    "optimizer_conventions": ("torch",),
    "keeps_vacancies": True,
    "tensor_platform": "torch",
    "requires": ("typed_values",),
    "annotations": {"author": "Ada"},
}


def fields_with_names(root):
    return {
        "tensors": {f"{root}.{key}": StoredTensor((3,), "uint8") for key in ("w", "tied", "cursor")},
        "ties": {f"{root}.tied": f"{root}.w"},
        "values": {f"{root}.epoch": 3},
        "sharded": frozenset([f"{root}.w"]),
        "optional": frozenset([f"{root}.epoch"]),
        "process_states": {root: ProcessStates([{"next_index": 1}])},
        "guessed_ties": frozenset([f"{root}.tied"]),
        "per_rank": {f"{root}.cursor": [1, 2]},
        "origins": {f"{root}.w": Origin([("dict", root), ("dict", "w")], "numpy")},
        "containers": {root: [Container("dict", None, ["w", "epoch", "tied", "cursor"])]},
        "native_names": {f"{root}.w": "net.weight"},
        "native_optimizers": {f"{root}.epoch": NativeOptimizer({"lr": "learning_rate"})},
        "configs": {root: {"config.json": "{}"}},
        "outlines": {root: "{}"},
    }


def test_renamed_translates_every_field():
    # A new field fails this until it is listed in one of the two tables.
    assert {field.name for field in dataclasses.fields(Metadata)} == {*FIELDS_WITHOUT_NAMES, *fields_with_names("old")}
    old = Metadata(**FIELDS_WITHOUT_NAMES, **fields_with_names("old"))
    new = Metadata(**FIELDS_WITHOUT_NAMES, **fields_with_names("new"))
    assert renamed(old, dict(zip(new.names, old.names, strict=True))) == new


def test_renamed_leaves_no_trace_of_a_hidden_name():
    old = Metadata(**FIELDS_WITHOUT_NAMES, **fields_with_names("old"))
    only_the_alias = Metadata(**FIELDS_WITHOUT_NAMES, tensors={"head": old.tensors["old.tied"]}, guessed_ties={"head"})
    assert renamed(old, {"head": "old.tied"}) == only_the_alias


@pytest.mark.parametrize("rules", [[], [Rename("w", "weight")], [Rename("counts", "tallies")]])
@pytest.mark.parametrize("is_tied", [False, True])
def test_scalars_are_tied_after_a_load_if_they_were_when_saved(tmp_path, is_tied, rules):
    count = np.array(3)
    saved = {"first": count, "second": count if is_tied else np.array(4)}
    hp.save(tmp_path, {"counts": Holder(saved), "w": MATRIX}, rules=rules)
    target = Holder(dict.fromkeys(saved, np.array(0)))
    hp.load(tmp_path, {"counts": target, "w": MATRIX.copy()}, rules=rules)
    assert target.contents == saved
    assert (target.contents["first"] is target.contents["second"]) == is_tied
