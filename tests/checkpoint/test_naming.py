import pytest

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosFile, CosmosNaming, parse_step_name, step_name
from tests.support.world import PipePlatform

NAMES = {
    "iter_000000100.pt": CosmosFile(100),
    "iter_000000100_model.pt": CosmosFile(100, "model"),
    "iter_000000100_optim_mp_3.pt": CosmosFile(100, "optim", 3),
    "iter_1234567890_ema_model_mp_0_pp_1_ep_12.pt": CosmosFile(1234567890, "ema_model", 0, 1, 12),
    "iter_000000000_scheduler_pp_2.pt": CosmosFile(0, "scheduler", pp=2),
}


def written(tree, size, key, **groups):
    namings = [CosmosNaming(PipePlatform(rank, size, {}), tree, **groups) for rank in range(size)]
    return {rank: str(naming.file(5, key))[14:] for rank, naming in enumerate(namings) if naming.writes(key)}


def test_step_names():
    assert [parse_step_name(step_name(step)) for step in (0, 100, 10**12)] == [0, 100, 10**12]
    assert not any(map(parse_step_name, ["step_5", "step_0000000005", "step_000000005.bak", "step_000000005\n"]))


@pytest.mark.parametrize("name", NAMES)
def test_cosmos_names_are_formatted_and_parsed(name):
    assert (str(NAMES[name]), CosmosFile.parse(name)) == (name, NAMES[name])


@pytest.mark.parametrize(
    "name",
    ["iter_100.pt", "exp.pt_v2/iter_000000100.pt", "iter_000000100_model_mp_01.pt", "iter_000000100_trainer_mp_1.pt"],
)
def test_other_names_are_not_parsed(name):
    assert CosmosFile.parse(name) is None


@pytest.mark.parametrize("fields", [(-1,), (1, "a/b"), (1, "model_mp_1"), (1, "trainer", 0), (1, "model", -1)])
def test_a_file_that_would_be_mistaken_for_another_is_refused(fields):
    with pytest.raises(hp.HyperparError, match="reads back"):
        CosmosFile(*fields)


def test_only_the_first_replica_writes():
    assert written(None, 3, "model") == {0: "_model.pt"}
    tree = hp.ProcessGroupConfig.from_order("tp-cp-dp", tp=2, cp=2, dp=-1)
    assert written(tree, 8, "optim") == {0: "_optim_mp_0.pt", 1: "_optim_mp_1.pt"}
    assert written(tree, 8, "trainer") == {0: ".pt"}
    assert str(CosmosNaming(PipePlatform(7, 8, {}), tree).file(5, "model")) == "iter_000000005_model_mp_1.pt"


def test_pipeline_and_expert_ranks_have_files_of_their_own():
    tree = hp.ProcessGroupConfig.from_order("tp-ep-dp-pp", tp=1, ep=2, dp=2, pp=2)
    assert written(tree, 8, "model") == {
        0: "_model_pp_0_ep_0.pt",
        1: "_model_pp_0_ep_1.pt",
        4: "_model_pp_1_ep_0.pt",
        5: "_model_pp_1_ep_1.pt",
    }


def test_a_group_is_never_guessed_to_be_a_replica():
    tree = hp.ProcessGroupConfig.from_order("spatial-dp", spatial=2, dp=2)
    with pytest.raises(hp.HyperparError, match="'spatial' splits the model"):
        written(tree, 4, "model")
    assert written(tree, 4, "model", mp="spatial") == {0: "_model_mp_0.pt", 1: "_model_mp_1.pt"}
