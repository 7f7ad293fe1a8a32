import random

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.platform import gather_padded, padding
from tests.support.world import run_world


def gather_all(size, jobs):
    """Gathers each list of messages in turn; returns, for each, the lengths that went over the wire."""

    def rank_main(rank):
        widths = []

        def gather_equal(vector):
            widths[-1].append(len(vector))
            parts = hp.get_platform().all_gather_bytes(vector.tobytes(), None)
            return np.stack([np.frombuffer(part, np.uint8) for part in parts])  # raises unless the lengths are equal

        for messages in jobs:
            widths.append([])
            assert gather_padded(messages[rank], gather_equal) == messages
        return widths

    return run_world(size, rank_main)[0]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_any_lengths_arrive_intact_in_few_shapes(size):
    generator = random.Random(size)
    lengths = [0, 1, 247, 248, 249, 256, 504, 505, 5000, 70_001]
    jobs = [[generator.randbytes(generator.choice(lengths)) for _ in range(size)] for _ in range(60)]
    jobs += [[b""] * size, [b"\0" * 300] * size]
    assert all(width.bit_count() == 1 for widths in gather_all(size, jobs) for width in widths)


def test_short_messages_take_one_collective():
    assert gather_all(3, [[b"", b"x" * 248, b"y"]]) == [[256]]


def test_one_long_message_does_not_multiply_memory(monkeypatch):
    monkeypatch.setattr(padding, "_MAX_RECEIVED_BYTES", 4096)
    (widths,) = gather_all(3, [[b"a", random.Random(0).randbytes(20_000), b"b" * 1500]])
    assert max(widths) * 3 <= 4096
