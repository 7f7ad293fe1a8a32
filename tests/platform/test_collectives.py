import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import DamagedError, PlatformError
from hyperpar.platform import Group
from hyperpar.platform.collectives import Collectives, digest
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
