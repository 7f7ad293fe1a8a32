"""hyper-parallel's DTensor. The library is not on PyPI, so this runs only where it has been installed by hand."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import hyperpar as hp
from hyperpar.testing import run_ranks

torch = pytest.importorskip("torch")


# Importing it here would pick its platform for the whole test process.
@pytest.mark.skipif(find_spec("hyper_parallel") is None, reason="hyper-parallel is not installed")
def test_two_ranks_then_four_then_plain(tmp_path):
    for world_size, phase in (2, "save"), (4, "load"):
        command = [sys.executable, Path(__file__).with_name("job_hyper_parallel.py"), phase, tmp_path]
        outputs = run_ranks(command, world_size, timeout=240, env={"HYPER_PARALLEL_PLATFORM": "torch"})
        assert [output.split()[-1] for output in outputs] == ["passed"] * world_size
    state = {"w": torch.ones(8, 4), "zeros": torch.ones(8, 4)}
    hp.load(tmp_path / "tensor", state)
    assert torch.equal(state["w"], torch.arange(32.0).reshape(8, 4))
    assert not state["zeros"].any()
