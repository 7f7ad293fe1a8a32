"""Every framework loads every framework's checkpoint, in five launches that also mix frameworks and launchers."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from hyperpar.layout import Box
from hyperpar.platform import codec
from hyperpar.testing import run_ranks
from hyperpar.testing.processes import loopback_environment
from tests.interop.job import PLAIN, tensors
from tests.interop.natives import NATIVES
from tests.support.ports import quiet_port

JOB = Path(__file__).with_name("job.py")
BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "PYTHONPATH": str(JOB.parents[2]),
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",  # msrun starts whichever `python` it finds
    "MS_WORKER_IP": "127.0.0.1",
    "CUDA_VISIBLE_DEVICES": "",
}
LOADING_RANKS = {"torch": 2, "jax": 3, "mindspore": 2}
LIMIT_SECONDS = 240
pytestmark = pytest.mark.timeout(5 * LIMIT_SECONDS)


def launch(launcher, size, framework, folder, *actions):
    address = ["--master_addr=127.0.0.1", f"--master_port={quiet_port()}"]
    options = {
        "torchrun": [f"--nproc_per_node={size}"],
        "msrun": [f"--worker_num={size}", f"--local_worker_num={size}", "--join=True"],
    }[launcher]
    command = [BIN / launcher, *address, *options, JOB, framework, folder, *actions]
    log = folder / f"{launcher}-{framework}.log"
    with log.open("wb") as output:
        environment = os.environ | loopback_environment() | ENVIRONMENT
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        status = process.wait(LIMIT_SECONDS)
    except psutil.TimeoutExpired:
        status = "none in time"
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    assert status == 0, (
        f"{framework} under {launcher}, exit status {status}:\n{log.read_text(errors='replace')[-8000:]}"
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    run_ranks([sys.executable, JOB, "torch", folder, "save"], 3, timeout=LIMIT_SECONDS, env=ENVIRONMENT)
    launch("msrun", 2, "jax", folder, "save")
    launch("torchrun", LOADING_RANKS["mindspore"], "mindspore", folder, "save", "load")
    launch("torchrun", LOADING_RANKS["jax"], "jax", folder, "load")
    launch("msrun", LOADING_RANKS["torch"], "torch", folder, "load")
    return folder


@pytest.mark.parametrize("target", NATIVES)
@pytest.mark.parametrize("source", NATIVES)
def test_rows_saved_by_one_load_as_columns_in_another(results, source, target):
    size = LOADING_RANKS[target]
    ranks = [codec.loads((results / f"{source}-to-{target}.{rank}").read_bytes()) for rank in range(size)]
    assert [plain for _, plain in ranks] == [PLAIN] * size
    for name, values in tensors(source).items():
        holders = np.zeros(values.shape, int)
        for dtype, offset, shape, data in (part for held, _ in ranks for part in held[name]):
            index = Box(offset, shape).slices()
            assert (dtype, data) == (values.dtype.name, values[index].tobytes()), name
            holders[index] += 1
        assert (holders == (size if name.startswith("whole") else 1)).all(), name
