"""Every release opens what every earlier one stored. Add cases here; never change one."""

import shutil

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.naming import step_name
from tests.fixtures import version_1
from tests.fixtures.version_1 import MATRIX, RUN, VALUES
from tests.support.shards import rows, same_bits
from tests.support.world import run_world


def test_version_1_reads_whole():
    stored = hp.read(RUN)
    assert not list(open_checkpoint(RUN).find_damage())
    expected = {f"arrays.{name}": array for name, array in version_1.arrays().items()}
    expected |= dict.fromkeys(["rows", "columns", "irregular"], MATRIX) | dict.fromkeys(
        ["embedding", "head"], MATRIX + 1
    )
    assert all(same_bits(stored[name], array) for name, array in expected.items())
    assert repr({name: stored[f"values.{name}"] for name in VALUES}) == repr(VALUES)
    assert [(own["at"], own["seen"].tolist()) for own in stored["cursor"]] == [(0, []), (1, [0]), (2, [0, 1])]
    assert len(stored) == len(expected) + len(VALUES) + 3


def test_version_1_resumes_on_another_world():
    def job(rank):
        resumed = hp.Checkpointer(RUN).resume(version_1.state(rank, 2, fresh=True))
        state, (array, pair) = resumed.state, resumed.state["average"].history
        assert (resumed.step, array.tolist(), pair) == (version_1.STEP, [0, 1], (3, "x"))
        assert same_bits(state["columns"].local, rows(MATRIX, rank, 2, dim=1).local)
        assert same_bits(state["head"].local, rows(MATRIX + 1, rank, 2).local)
        assert repr(state["values"]) == repr(VALUES)
        return state["cursor"].value["at"]

    assert run_world(2, job) == [0, 1]


def test_a_version_1_run_is_pruned_once_it_has_been_resumed(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    with hp.Checkpointer(run, keep=2) as checkpoints:
        resumed = checkpoints.resume(version_1.state(0, 1, fresh=True))
        for later in (1, 2):
            checkpoints.save(resumed.step + later, resumed.state, wait=True)
            assert (run / step_name(version_1.STEP)).exists() == (later == 1)
