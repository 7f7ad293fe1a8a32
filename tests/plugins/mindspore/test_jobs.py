import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import hyperpar as hp
from hyperpar.platform import Launch
from hyperpar.testing import check_platform, run_ranks
from hyperpar.testing.processes import free_port
from hyperpar_mindspore import runtime
from hyperpar_mindspore.platform import MindSporePlatform
from tests.support.ports import quiet_port

JOB = Path(__file__).with_name("job.py")


def all_end(pids):
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    for _ in range(200):
        processes = [process for process in psutil.wait_procs(processes, 0.1)[1] if not is_zombie(process)]
        if not processes:
            return True
    return False


def is_zombie(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_alone(tmp_path):
    platform = hp.init(MindSporePlatform())
    assert platform.membership() == (0, 1)
    assert not runtime.is_communicating()
    check_platform(platform, tmp_path)


def test_four_ranks_under_torchrun_variables(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    search_path = os.pathsep.join([str(JOB.parents[3]), *filter(os.path.isabs, sys.path)])
    outputs = run_ranks([sys.executable, JOB, "full", tmp_path], 4, timeout=240, env={"PYTHONPATH": search_path})
    assert [len(json.loads(output.splitlines()[-1])) for output in outputs] == [2, 0, 0, 0]
    assert os.listdir() == []


@pytest.mark.parametrize("scenario", ["start", "adopt"])
def test_under_msrun(scenario, tmp_path):
    folder = Path(sys.executable).parent
    command = [folder / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True", "--master_addr=127.0.0.1"]
    command += [f"--master_port={quiet_port()}", "--log_dir=logs", JOB, scenario, tmp_path]
    env = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "MS_WORKER_IP": "127.0.0.1"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as msrun:
        try:
            status = msrun.wait(200)
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(msrun.pid).children(recursive=True), msrun]:
                process.kill()
            raise
    assert status == 0
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
    assert sorted((tmp_path / "ranks").read_text().split()) == ["0", "1"]  # the scheduler did not go on


def test_the_scheduler_ends_when_rank_0_is_killed():
    code = """
import os, time, psutil, hyperpar as hp
from mindspore import communication

def wait_for_the_watcher_to_fork():
    while len(children := psutil.Process().children(recursive=True)) < 2:
        time.sleep(0.05)
    print(*[child.pid for child in children], flush=True)
    os.kill(os.getpid(), 9)

communication.init = wait_for_the_watcher_to_fork
hp.init("mindspore")
"""
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | job, stdout=subprocess.PIPE, timeout=100)
    assert result.returncode == -signal.SIGKILL
    pids = [int(pid) for pid in result.stdout.split()]
    assert len(pids) == 2
    assert all_end(pids)


def test_an_occupied_port_is_an_error(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(hp.HyperparError, match="cannot listen"):
        MindSporePlatform().start(Launch("torchrun", 0, 2, host="127.0.0.1", port=taken.getsockname()[1]), 5)


def test_collectives_before_init_are_an_error(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(hp.HyperparError, match="init"):
        MindSporePlatform().all_gather_bytes(b"", None)
