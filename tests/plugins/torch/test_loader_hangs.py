"""A hang in a job with DataLoader workers is shown at the main thread's line."""

import pytest

from tests.support.consoles import WiredNode, write_script

SCRIPT = """
import torch
from torch.utils.data import DataLoader
def waiting(): time.sleep(600)
def stuck(): time.sleep(600)
if __name__ == "__main__":
    loader = DataLoader(torch.arange(100), num_workers=[2, 1, 1][rank], multiprocessing_context=sys.argv[1])
    for step, batch in enumerate(loader):
        if step == 4:
            # A spawned loader takes seconds to start, so the ranks ping only once they all have their batches.
            (here / f"loaded{rank}").touch()
            for other in range(3): wait_for(f"loaded{other}")
            ping(); ping()
            (stuck if rank == 2 else waiting)()
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_hang_with_data_loader_workers(tmp_path, start_method):
    script = write_script(tmp_path, SCRIPT)
    options = ["--nproc-per-node", 3, "--hang-timeout", 2, "--max-restarts", 0]
    with WiredNode(tmp_path, *options, script, start_method) as node:
        (failure,) = node.ends_with(1).events("attempt_failed")
    assert (failure["rank"], failure["is_symptom"]) == (2, False)
    frames = [line for line in failure["detail"].splitlines() if line.startswith("  ")]
    assert [frame.split()[-1] for frame in frames] == ["waiting", "<module>", "stuck", "<module>"]
    line = script.read_text().splitlines().index("def stuck(): time.sleep(600)") + 1
    assert frames[2] == f'  File "{script}", line {line} in stuck'
    assert "in _feed" in (node.logs / "rank2.err").read_text()
