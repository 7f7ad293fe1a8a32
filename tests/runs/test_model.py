"""A short version of `./dev sequences`."""

from collections import Counter

from tests.support.sequences import run_sequences

MOST_BATCHES = 8


def run_until_seen(parent_url, batch_size, kinds):
    """Runs batches of sequences until each kind of outcome has come up, and returns the kinds that never did.

    What a seed draws changes with the versions of Python and Hypothesis, so no one batch is sure to hold them all.
    """
    tally = Counter()
    unseen = kinds
    for batch_seed in range(1, MOST_BATCHES + 1):
        tally += run_sequences(parent_url, batch_size, batch_seed)
        unseen = [kind for kind in kinds if not tally[kind]]
        if not unseen:
            break
    return unseen


def test_random_sequences_on_a_local_disk(tmp_path):
    kinds = ["steps pruned", "steps set aside", "saves: TakenOverError", "saves: crashed", "rollbacks: crashed"]
    assert run_until_seen(tmp_path, 40, kinds) == []


def test_random_sequences_on_the_s3_server(s3_url):
    assert run_until_seen(s3_url, 5, ["steps set aside"]) == []
