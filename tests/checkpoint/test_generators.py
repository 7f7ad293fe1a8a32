import random

import numpy as np
import pytest

import hyperpar as hp


def draw(generator):
    """One normal value leaves its twin in the generator's cache."""
    return generator.gauss(0, 1) if hasattr(generator, "gauss") else generator.standard_normal()


@pytest.mark.parametrize("wrap", [hp.PerRank, lambda generator: generator])
@pytest.mark.parametrize(
    "generator",
    [
        random,
        random.Random(1),
        np.random,
        np.random.RandomState(1),
        *(np.random.Generator(bits(1)) for bits in (np.random.PCG64, np.random.Philox, np.random.MT19937)),
    ],
)
def test_the_next_draws_are_replayed(tmp_path, generator, wrap):
    draw(generator)
    hp.save(tmp_path, {"rng": wrap(generator)})
    expected = [draw(generator) for _ in range(3)]
    hp.load(tmp_path, {"rng": wrap(generator)})
    assert [draw(generator) for _ in range(3)] == expected


def test_what_cannot_be_replayed_is_refused(tmp_path):
    with pytest.raises(hp.HyperparError, match="SystemRandom has no state"):
        hp.save(tmp_path, {"rng": random.SystemRandom()})
    hp.save(tmp_path, {"rng": np.random.default_rng(1)})
    with pytest.raises(hp.HyperparError, match="PCG64DXSM"):
        hp.load(tmp_path, {"rng": np.random.Generator(np.random.PCG64DXSM(1))})
