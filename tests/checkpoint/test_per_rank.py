import numpy as np
import pytest

import hyperpar as hp
from tests.support.shards import rows
from tests.support.world import errors_on, run_world


def cursor(rank):
    return {"file": f"part-{rank}" * (100 * rank + 1), "seen": np.arange(rank + 1), "offsets": {rank: (rank, None)}}


@pytest.fixture
def two_ranks(tmp_path):
    run_world(2, lambda rank: hp.save(tmp_path, {"cursor": hp.PerRank(10 + rank), "step": 3}))
    return tmp_path


def load_cursor(path, **options):
    return hp.load(path, {"cursor": hp.PerRank(0, **options), "step": 0})["cursor"].value


def test_each_rank_gets_its_own_value(tmp_path):
    def load(rank):
        held = {"file": "", "seen": np.zeros(7, int), "offsets": {}}
        hp.load(tmp_path, {"data": hp.PerRank(held)})
        return held

    run_world(4, lambda rank: hp.save(tmp_path, {"data": hp.PerRank(cursor(rank))}))
    expected = repr([cursor(rank) for rank in range(4)])
    for found in (run_world(4, load), hp.read(tmp_path)["data"]):
        assert repr([{key: item[key] for key in cursor(0)} for item in found]) == expected


def test_only_some_ranks_may_have_one(tmp_path):
    def state(rank, value):
        return {"step": 1} | ({"last": hp.PerRank(value)} if rank else {})

    run_world(2, lambda rank: hp.save(tmp_path, state(rank, 5)))
    assert run_world(2, lambda rank: hp.load(tmp_path, state(rank, 0)))[1]["last"].value == 5
    assert hp.read(tmp_path)["last"] == [None, 5]
    for message in errors_on(2, lambda rank: hp.load(tmp_path, state(1, 0))):
        assert "last: missing" in message


def test_a_changed_world_size_needs_a_rule(two_ranks):
    with pytest.raises(hp.HyperparError, match="cursor: it was saved for each of 2 ranks, and there are now 1"):
        load_cursor(two_ranks)


@pytest.mark.parametrize(
    ("resize", "expected"),
    [("keep", [10, 11, 0]), ("reset", [0, 0, 0]), (lambda saved, rank, size: sum(saved) // size + rank, [7, 8, 9])],
)
def test_rules_for_a_changed_world_size(two_ranks, resize, expected):
    assert run_world(3, lambda rank: load_cursor(two_ranks, resize=resize)) == expected
    assert run_world(2, lambda rank: load_cursor(two_ranks, resize=resize)) == [10, 11]


def test_per_rank_and_shared_values_do_not_mix(two_ranks):
    with pytest.raises(
        hp.HyperparError, match=r"(?s)cursor: it was saved for each rank.*step: the state has a PerRank"
    ):
        hp.load(two_ranks, {"cursor": 0, "step": hp.PerRank(0)})


def test_misuse_is_refused(tmp_path):
    with pytest.raises(hp.HyperparError, match="resize must be"):
        hp.PerRank(0, resize="wrap")
    with pytest.raises(hp.HyperparError, match="inside another"):
        hp.save(tmp_path, {"a": hp.PerRank([hp.PerRank(1)])})
    with pytest.raises(hp.HyperparError, match="sharded over ranks"):
        hp.save(tmp_path, {"a": hp.PerRank(rows(np.ones(4), 0, 2))})
