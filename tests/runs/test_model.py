"""A short version of `./dev sequences`."""

from tests.support.run_model import run_sequences


def test_random_sequences_on_a_local_disk(tmp_path):
    tally = run_sequences(tmp_path, 40, first_seed=1)
    exercised = ["steps pruned", "steps set aside", "saves: TakenOverError", "saves: crashed", "rollbacks: crashed"]
    assert [kind for kind in exercised if not tally[kind]] == []


def test_random_sequences_on_the_s3_server(s3_url):
    assert run_sequences(s3_url, 5, first_seed=1)["steps set aside"]
