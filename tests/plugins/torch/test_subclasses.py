"""Tensor subclasses that are shards, and those that may be."""

import sys
from itertools import combinations
from pathlib import Path

import pytest
import torch

import hyperpar as hp
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Box
from hyperpar.testing import run_ranks
from hyperpar_torch.pieces import flat_pieces
from tests.plugins.torch import job_subclasses as job


def test_shards_are_saved_as_such_and_doubtful_ones_are_refused(tmp_path):
    for world_size, phase in (2, "save"), (4, "load"):
        command = [sys.executable, Path(__file__).with_name("job_subclasses.py"), phase, tmp_path]
        assert [output.split() for output in run_ranks(command, world_size, timeout=240)] == [["passed"]] * world_size
    for folder, names in ("kinds", ["layout", "chunked", "sharded"]), ("whole", ["tagged", "parameter", "buffer"]):
        state = {name: torch.zeros(8, 4) for name in names}
        hp.load(tmp_path / folder, state)
        assert all(torch.equal(tensor, job.WHOLE) for tensor in state.values())
    assert hp.read(tmp_path / "remedies 0")["shard"].shape == (8, 4)


def test_one_process_takes_a_subclass_for_whole(tmp_path):
    hp.save(tmp_path / "c", {"w": job.WHOLE.as_subclass(job.WithOperations)})
    target = torch.zeros(8, 4).as_subclass(job.WithOperations)
    hp.load(tmp_path / "c", {"w": target})
    assert torch.equal(target, job.WHOLE)


def test_a_subclass_that_claims_more_than_it_holds_is_refused_even_alone(tmp_path):
    class Half(torch.Tensor):
        shape = (8, 4)

    with pytest.raises(InvalidValueError, match=r"claims the shape \[8, 4\] and holds \[4, 4\]"):
        hp.save(tmp_path / "c", {"w": torch.zeros(4, 4).as_subclass(Half)})


def test_every_flat_range_is_cut_into_the_right_boxes():
    whole = torch.arange(24).reshape(2, 3, 4)
    for start, end in combinations(range(25), 2):
        pieces = flat_pieces(whole.flatten()[start:end], whole.shape, start)
        assert len(pieces) <= 5
        assert sum(piece.tensor.numel() for piece in pieces) == end - start
        for offset, tensor in pieces:
            assert torch.equal(whole[Box(offset, tuple(tensor.shape)).slices()], tensor)
