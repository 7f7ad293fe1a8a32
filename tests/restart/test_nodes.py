"""Several supervisors and a real Redis, on loopback."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from hyperpar.platform.addresses import free_ports
from tests.support.chaos import send
from tests.support.jobs import Node, Redis, wait_until

SCRIPT = """
import os, pathlib, sys, time
import hyperpar as hp
from hyperpar.errors import StorageError
folder, env = pathlib.Path(sys.argv[1]), dict(os.environ)
print("world", env["WORLD_SIZE"], "attempt", env["TORCHELASTIC_RESTART_COUNT"])
os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")  # each saves alone
while not (folder / "stop").exists():
    if (folder / f"fail{env['TORCHELASTIC_RESTART_COUNT']}-{env['RANK']}").exists():
        raise ValueError("the bug")
    if (folder / f"save{os.getpid()}").exists():
        try:
            hp.save(folder / f"saved{os.getpid()}", {"w": 1})
        except StorageError as error:
            (folder / f"refused{os.getpid()}").write_text(str(error))
            raise
        break
    time.sleep(0.02)
"""


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def add(tmp_path, redis):
    (tmp_path / "script.py").write_text(SCRIPT)
    with ExitStack() as stack:

        def add(name, *options, url=redis.url):
            common = ["--rendezvous", url, "--node-timeout", 2, "--backoff", 0]
            return stack.enter_context(Node(tmp_path, *common, *options, tmp_path / "script.py", tmp_path, name=name))

        yield add


def sees(node, text):
    return wait_until(lambda: text in node.console, 40)


def test_failures_on_two_nodes_share_one_count(add, tmp_path):
    for name in ("fail0-0", "fail1-1"):
        (tmp_path / name).touch()
    for node in [add(name, "--nnodes", 2, "--max-restarts", 1) for name in "ab"]:
        assert "rank 1 raised ValueError: the bug" in node.ends_with(1).console
        assert "attempt 2" not in node.console


def test_nodes_join_and_a_spare_steps_in(add, tmp_path):
    options = ["--nnodes", "1:2", "--max-restarts", 0]
    sees(first := add("a", *options), "world 1")
    sees(second := add("b", *options), "world 2 attempt 1")
    sees(spare := add("c", *options), "waits as a spare")
    assert not spare.events("worker_started")
    first.process.kill()
    sees(spare, "world 2 attempt 2")
    (tmp_path / "stop").touch()
    assert "was lost" in second.ends_with(0).console
    spare.ends_with(0)


def test_the_world_is_kept_divisible_and_a_name_can_be_reused(add, tmp_path):
    (tmp_path / "stop").touch()
    for names in ("ab", "cd"):
        nodes = [add(name, "--nnodes", 2, "--nproc-per-node", 3, "--world-divisible-by", 4) for name in names]
        assert sorted(node.ends_with(0).console.count("world 4") for node in nodes) == [1, 3]


def test_an_outage_that_empties_redis_stops_nothing(add, redis, tmp_path):
    nodes = [add(name, "--nnodes", 2) for name in "ab"]
    for node in nodes:
        sees(node, "world 2")
    redis.stop()
    pid = nodes[0].events("worker_started")[0]["pid"]
    (tmp_path / f"save{pid}").touch()
    time.sleep(3)
    redis.start()
    wait_until((tmp_path / f"saved{pid}/hyperpar-manifest.json").exists)
    (tmp_path / "stop").touch()
    assert [node.ends_with(0).events("job_ended")[0]["restarts"] for node in nodes] == [0, 0]


@pytest.mark.parametrize("how", [(), ("--no-python", sys.executable, "-u")])
def test_a_node_that_was_cut_off_cannot_commit(add, tmp_path, how):
    stale, other = (add(name, "--nnodes", "1:2", *how) for name in "ab")
    sees(stale, "world 2")
    send([stale.process], signal.SIGSTOP)
    wait_until(lambda: other.events("attempt_started")[-1]["world_size"] == 1)
    worker = stale.events("worker_started")[-1]["pid"]
    (tmp_path / f"save{worker}").touch()
    wait_until(lambda: all(process.pid != worker for process in stale.family()))
    assert "this worker's attempt has ended" in (tmp_path / f"refused{worker}").read_text()
    assert not (tmp_path / f"saved{worker}").exists()
    send([stale.process], signal.SIGCONT)
    wait_until(lambda: other.events("attempt_started")[-1]["world_size"] == 2)


def test_credentials_and_tls_come_from_the_url(add, redis, tmp_path):
    refused = add("a", url=redis.url.replace(Redis.PASSWORD, "wrong-password")).ends_with(2).console
    assert "refused the credentials" in refused
    assert "wrong-password" not in refused
    key, certificate, (port,) = tmp_path / "key.pem", tmp_path / "certificate.pem", free_ports(1)
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    redis.stop()
    redis.start("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    (tmp_path / "stop").touch()
    add("b", url=f"rediss://:{Redis.PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={certificate}").ends_with(0)
