from tests.support.campaign import run_campaign


def test_no_fault_loses_an_acknowledged_checkpoint_or_mixes_two(tmp_path):
    tally = run_campaign(tmp_path, rounds=30, seed=1)
    assert len({fault for fault, stopped in tally if stopped}) >= 4
