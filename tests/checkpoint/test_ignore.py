"""`ignore=` on saving. Whatever is saved with it must load, strictly, with the same patterns."""

import logging

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.rules import Fuse, Rename, Split
from hyperpar.errors import InvalidValueError, MismatchError
from tests.support.holder import Holder
from tests.support.world import errors_on, run_world


def make_state(value):
    return {"model": {"base": np.full(2, value), "adapter": np.full(2, value)}, "epoch": value}


def load(path, state, **options):
    reports = []
    return hp.load(path, state, on_report=reports.append, **options), reports[0]


class Broken(Holder):
    def state_dict(self):
        raise NotImplementedError


def save_in_background(*args, **options):
    hp.save_async(*args, **options).result()


@pytest.mark.parametrize("save", [hp.save, save_in_background])
@pytest.mark.parametrize("ignore", ["model.base", ["*.base"]])
def test_ignored_names_are_not_stored(tmp_path, save, ignore):
    save(tmp_path, make_state(1), ignore=ignore)
    assert list(hp.read(tmp_path)) == ["model.adapter", "epoch"]

    loaded, report = load(tmp_path, make_state(0), ignore=ignore)
    assert (loaded["model"]["base"][0], loaded["model"]["adapter"][0], loaded["epoch"]) == (0, 1, 1)
    assert report.ignored == ("model.base",)
    with pytest.raises(MismatchError, match=r"model\.base: missing"):
        hp.load(tmp_path, make_state(0))


def test_what_is_ignored_need_not_be_saveable(tmp_path):
    def state(value):
        return {
            "skip": [len, np.array([object()]), Broken({})],
            "skip_per_rank": hp.PerRank(len),
            "holder": Holder({"seen": [np.ones(1)] * value, "skip": abs}),
        }

    with pytest.raises(InvalidValueError, match=r"holder\.skip"):
        hp.save(tmp_path, state(2), ignore="skip*")
    hp.save(tmp_path, state(2), ignore="*skip*")
    loaded, report = load(tmp_path, state(0), ignore="*skip*")
    assert loaded["skip"][0] is len
    assert loaded["holder"].value["skip"] is abs
    assert len(loaded["holder"].value["seen"]) == 2
    assert set(report.ignored) == {"skip.0", "skip.1", "skip.2", "skip_per_rank", "holder.skip"}


def test_an_ignored_value_deep_in_a_state_dict_stays(tmp_path):
    def holder(value):
        return Holder({"options": {"path": f"/{value}", "rate": value, "more": {"path": value}}})

    hp.save(tmp_path, holder(1), ignore="*.path")
    assert hp.load(tmp_path, holder(0), ignore="*.path").value == {
        "options": {"path": "/0", "rate": 1, "more": {"path": 0}}
    }


def test_the_other_name_of_a_tie_keeps_the_data(tmp_path):
    def state(value):
        return dict.fromkeys(["first", "second"], np.full(2, value))

    hp.save(tmp_path, state(1), ignore="first")
    assert list(hp.read(tmp_path)) == ["second"]
    assert hp.load(tmp_path, state(0), ignore="first")["first"].tolist() == [1, 1]


def test_recorded_containers_list_only_what_is_stored(tmp_path):
    state = {"a": {"skip": np.ones(1)}, "b": [np.ones(1), {"skip": 1}], "c": 1}
    hp.save(tmp_path, state, ignore="*.skip")
    containers = open_checkpoint(tmp_path).metadata.containers
    assert {name: own[0].keys for name, own in containers.items()} == {"": ["b", "c"], "b": [0]}


@pytest.mark.parametrize(
    ("rule", "ignore", "stored"),
    [
        (Rename("base", "frozen"), "*.base", ["model.adapter"]),
        (Rename("base", "frozen"), "*.frozen", ["model.adapter"]),
        (Split("base", ["q", "k"]), "*.base", ["model.adapter"]),
        (Split("base", ["q", "k"]), "*.q", ["model.adapter", "model.k"]),
        (Fuse(["base", "adapter"], "both"), "*.both", []),
        (Fuse(["base", "adapter"], "both"), ["*.base", "*.adapter"], []),
    ],
)
def test_patterns_match_own_and_stored_names(tmp_path, rule, ignore, stored):
    hp.save(tmp_path, make_state(1), ignore=ignore, rules=[rule])
    assert sorted(hp.read(tmp_path)) == ["epoch", *stored]
    loaded = hp.load(tmp_path, make_state(0), ignore=ignore, rules=[rule])
    assert (loaded["model"]["base"][0], loaded["epoch"]) == (0, 1)


def test_one_part_of_a_joined_tensor_cannot_be_left_out(tmp_path):
    with pytest.raises(InvalidValueError, match="all parts or none"):
        hp.save(tmp_path, make_state(1), ignore="*.base", rules=[Fuse(["base", "adapter"], "both")])


def test_an_idle_pattern_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hyperpar"):
        hp.save(tmp_path, make_state(1), ignore=["*.base", "*.bsae"])
    assert caplog.messages == ["rank 0: the ignore pattern '*.bsae' matches nothing in the state"]


def test_ranks_may_differ_in_what_is_ignored_but_not_in_the_patterns(tmp_path):
    def state(rank, offset):
        return {"drift": np.full(2, rank), "host": rank, "cursor": hp.PerRank(rank + offset), "log": hp.PerRank(rank)}

    ignore = ["drift", "host", "log"]
    run_world(2, lambda rank: hp.save(tmp_path / "c", state(rank, 5), ignore=ignore))
    assert dict(hp.read(tmp_path / "c")) == {"cursor": [5, 6]}
    assert run_world(2, lambda rank: hp.load(tmp_path / "c", state(rank, 0), ignore=ignore)["cursor"].value) == [5, 6]

    errors = errors_on(2, lambda rank: hp.save(tmp_path / "d", make_state(1), ignore=["epoch"][:rank]))
    assert all("different patterns" in str(error) for error in errors)


@pytest.mark.parametrize("is_cosmos", [False, True], ids=["native", "cosmos"])
def test_a_checkpointer_ignores_when_it_resumes_and_rolls_back(tmp_path, is_cosmos):
    def state(value):
        return {
            "model": make_state(value)["model"],
            "loop": {"epoch": value},
            "log": hp.PerRank(value),
            "hook": len,
            "trainer": {"host": value},
        }

    def run(_rank):
        tree = hp.ProcessGroupConfig.flat(tp=2)
        naming = CosmosNaming(hp.get_platform(), tree) if is_cosmos else None
        ignore = ["model.base", "log", "hook", "trainer"]
        with hp.Checkpointer(tmp_path, ignore=ignore, naming=naming, on_sigterm=None) as checkpoints:
            for step in (1, 2):
                checkpoints.save(step, state(step))
            outcomes = [checkpoints.resume(state(0), ignore="loop"), checkpoints.roll_back(state(0), 1)]
        assert outcomes[0].report.notes == ()
        weights = [np.concatenate(list(own.state["model"].values())).tolist() for own in outcomes]
        return weights, [own.state["loop"]["epoch"] for own in outcomes]

    assert run_world(2, run) == [([[0, 0, 2, 2], [0, 0, 1, 1]], [0, 1])] * 2
    assert not [name for name in hp.read(tmp_path) if "base" in name or "host" in name]


def test_weights_that_only_the_first_job_gets_from_its_start_are_reported(tmp_path):
    hp.save(tmp_path / "base", make_state(7)["model"])

    def job(**options):
        with hp.Checkpointer(tmp_path / "run", ignore="model.base", on_sigterm=None) as checkpoints:
            resumed = checkpoints.resume(**options)
            checkpoints.save((resumed.step or 0) + 1, resumed.state)
        return resumed.state["model"]["base"][0], resumed.report.notes

    assert job(state=make_state(0), start=tmp_path / "base") == (7, ())
    base, [note] = job(state=make_state(0), start=tmp_path / "base")
    assert base == 0
    assert note.startswith("model.base: left out by ignore=")

    state = make_state(0)
    hp.load(tmp_path / "base", state["model"])
    assert job(state=state) == (7, ())
