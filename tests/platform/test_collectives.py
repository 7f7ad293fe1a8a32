import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import DamagedError, InvalidValueError, PlatformError
from hyperpar.platform import Group
from hyperpar.platform.collectives import Collectives, digest
from hyperpar.platform.registry import lone_process
from tests.support.world import errors_on, run_world


def outcomes(size, failures):
    """What `together` raises on each rank, when the work raises `failures[rank]`."""

    def rank_main(rank):
        def work():
            if rank in failures:
                raise failures[rank]

        with pytest.raises(Exception, match=r".") as raised:
            Collectives(hp.get_platform()).together(work)
        assert hp.get_platform().all_gather_object(rank) == list(range(size))  # still in step
        return raised.type, str(raised.value)

    return run_world(size, rank_main)


def test_each_rank_keeps_its_own_result():
    results = run_world(3, lambda rank: Collectives(hp.get_platform()).exchange(lambda: (rank, b"!" * rank)))
    assert results == [(rank, [b"", b"!", b"!!"]) for rank in range(3)]


def test_one_failure_raises_its_type_everywhere():
    assert outcomes(3, {1: DamagedError("bad block")}) == [(DamagedError, "on rank 1: bad block")] * 3


def test_a_failure_on_every_rank_names_none():
    assert outcomes(2, dict.fromkeys(range(2), DamagedError("bad block"))) == [(DamagedError, "bad block")] * 2


def test_a_bug_keeps_its_type_where_it_happened():
    expected = [(ZeroDivisionError, "oops"), (hp.HyperparError, "on rank 0: ZeroDivisionError: oops")]
    assert outcomes(2, {0: ZeroDivisionError("oops")}) == expected


def test_different_failures_are_grouped_by_rank():
    failures = {0: DamagedError("first"), 1: DamagedError("first"), 3: PlatformError("second")}
    message = "several ranks failed:\n  - on ranks 0-1: first\n  - on rank 3: second"
    assert outcomes(4, failures) == [(DamagedError, message)] * 4


def test_a_huge_or_unencodable_message_still_arrives():
    _, (kind, message) = outcomes(2, {0: DamagedError("file \udcff " + "x" * 100_000)})
    assert kind is DamagedError
    assert message.startswith("on rank 0: file \\udcff x")
    assert len(message) < 20_000


@pytest.mark.parametrize(
    "data", [[b"same"] * 3, [b"a" * 10, b"b" * 7, b"a" * 10, b"a" * 10], [b"", b"", b"x", b"x", b"x"]], ids=len
)
def test_share_gives_every_distinct_message(data):
    results = run_world(
        len(data), lambda rank: Collectives(hp.get_platform()).share(data[rank], list(map(digest, data)))
    )
    assert results == [list(data)] * len(data)


def test_objects_gather_within_a_group_alone():
    def rank_main(rank):
        if rank == 1:
            return None
        platform, group = hp.get_platform(), Group("even", (0, 2))
        gathered = platform.all_gather_object(np.full(rank, rank), group)
        return platform.get_rank(group), platform.get_world_size(group), [array.tolist() for array in gathered]

    assert run_world(3, rank_main) == [(0, 2, [[], [2, 2]]), None, (1, 2, [[], [2, 2]])]


def test_an_object_that_needs_pickle_fails_on_every_rank():
    for message in errors_on(2, lambda rank: hp.get_platform().all_gather_object(object() if rank else 0)):
        assert message.startswith("on rank 1: cannot encode a builtins.object without pickle")


def test_a_group_name_is_not_a_group():
    with pytest.raises(PlatformError, match="expected a group, found 'dp'"):
        hp.get_platform("numpy").get_rank("dp")


def test_a_failure_in_a_group_names_the_rank_by_its_number_in_the_job():
    group = Group("odd", (1, 3))

    def rank_main(rank):
        def work():
            if rank == 3:
                raise DamagedError("bad block")

        if rank not in group.ranks:
            return None
        ranks = Collectives(hp.get_platform(), group)
        with pytest.raises(DamagedError) as raised:
            ranks.together(work)
        return ranks.group, ranks.rank, ranks.size, str(raised.value)

    message = "on rank 3: bad block"
    assert run_world(4, rank_main) == [None, (group, 0, 2, message), None, (group, 1, 2, message)]


@pytest.mark.parametrize(
    ("group", "error_class", "message"),
    [
        ("dp", PlatformError, "expected a group, found 'dp'"),
        ([0, 1], PlatformError, r"expected a group, found \[0, 1\]"),
        (Group("dp", ()), PlatformError, "'dp' does not fit this job"),
        (Group("dp", (0, 4)), PlatformError, r"ranks from 0 to 3, found \(0, 4\)"),
        (Group("dp", (1, 0)), PlatformError, "expected ascending ranks"),
        (Group("dp", (0, 0)), PlatformError, "expected ascending ranks"),
        (Group("dp", (0, "1")), PlatformError, "expected ascending ranks"),
        (Group("dp", (2, 3)), InvalidValueError, "rank 0 is not a member of the group 'dp', which holds ranks 2-3"),
    ],
)
def test_an_unusable_group_is_refused(monkeypatch, group, error_class, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(error_class, match=message):
        Collectives(hp.get_platform("numpy"), group)


def test_one_rank_of_a_job_can_work_alone():
    def rank_main(rank):
        return lone_process().gather_from(lambda: b"mine") if rank == 1 else None

    assert run_world(2, rank_main) == [None, [b"mine"]]


def test_a_launched_process_can_work_alone_before_it_joins(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    ranks = lone_process()
    assert (ranks.rank, ranks.size, ranks.group) == (0, 1, None)
