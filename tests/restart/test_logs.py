"""Logs are capped, and a full disk stops nothing."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.consoles import WiredNode, write_script
from tests.support.jobs import wait_until

FLOOD = "for line in range(3000): ping(); print(line, 'o' * 99)\n"
BUG_THEN_HANG = """
if attempt == 0: raise KeyError('the bug' + 9000 * '!')
def stuck(): time.sleep(600)
if attempt == 1: stuck()
"""
NAMESPACE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def small_disk(tmp_path):
    """Returns a prefix that runs a command with its logs and temporary directory on a tmpfs that only it sees."""
    disk = tmp_path / "node"
    disk.mkdir()
    probe = subprocess.run(["env", *NAMESPACE, "mount", "-t", "tmpfs", "none", disk], capture_output=True, timeout=60)
    if probe.returncode != 0:
        pytest.skip(f"cannot mount a tmpfs in a namespace of its own: {probe.stderr.decode().strip()}")

    def prefix(mount_options, then=":"):
        script = f"export TMPDIR={shlex.quote(str(disk))}; mount -t tmpfs -o {mount_options} none $TMPDIR || exit 9\n"
        return [*NAMESPACE, "sh", "-c", f'{script}{then}\nexec "$@"', "sh"]

    return prefix


def check_nothing_is_hidden(console):
    assert console.count("o" * 99) == 9000
    assert "rank 0 raised KeyError: 'the bug" in console
    assert "raise KeyError(" in console
    assert "in stuck" in console
    assert "restarts: 2," in console
    assert console.count("cannot write the logs") == 1


@pytest.mark.parametrize(
    ("mount_options", "then"),
    [("size=64k", ":"), ("size=64k", "head -c 65536 /dev/zero > $TMPDIR/filler"), ("nr_inodes=1", ":")],
    ids=["fills later", "full at the start", "no inodes"],
)
def test_a_full_disk_costs_no_restart_and_hides_no_cause(tmp_path, small_disk, mount_options, then):
    script = write_script(tmp_path, FLOOD + BUG_THEN_HANG)
    with WiredNode(tmp_path, "--hang-timeout", 1, script, prefix=small_disk(mount_options, then)) as node:
        check_nothing_is_hidden(node.ends_with(0, 60).console)
    assert "No space left on device" in node.console


@pytest.mark.parametrize("kind", ["script", "program"])
def test_no_temporary_directory_has_room(tmp_path, small_disk, kind):
    # Python would go on to /tmp, which a test may not fill.
    (tmp_path / "sitecustomize.py").write_text("import os, tempfile\ntempfile.tempdir = os.environ['TMPDIR']")
    then = f"export PYTHONPATH={shlex.quote(str(tmp_path))}:$PYTHONPATH"
    command = [write_script(tmp_path, "ping(); ping(); print('trained'); time.sleep(0 if attempt else 600)")]
    if kind == "program":
        command = ["--no-python", sys.executable, *command]
    options = ["--log-dir", "", "--hang-timeout", 1]
    with WiredNode(tmp_path, *options, *command, prefix=small_disk("nr_inodes=1", then)) as node:
        console = node.ends_with(0, 60).console
    assert "trained" in console
    assert "hung: no ping" in console
    assert "no logs were kept" in console


def test_a_programs_heartbeat_on_a_full_disk_is_no_bus_error(tmp_path, small_disk):
    code = "ping(); ping(); time.sleep(0 if attempt else 600)"
    (tmp_path / "sitecustomize.py").write_text("import os, tempfile\ntempfile.tempdir = os.environ['TMPDIR']")
    then = f"head -c 65536 /dev/zero > $TMPDIR/filler; export PYTHONPATH={shlex.quote(str(tmp_path))}:$PYTHONPATH"
    command = ["--hang-timeout", 1, "--no-python", sys.executable, write_script(tmp_path, code)]
    with WiredNode(tmp_path, *command, prefix=small_disk("size=64k", then)) as node:
        assert "attempt 0 ended: rank 0 hung" in node.ends_with(0, 60).console


def test_logs_go_on_once_there_is_room_and_mark_the_gap(tmp_path, small_disk):
    code = "print('lost'); wait_for('told'); (here / 'node/filler').unlink()\n"
    code += "print('kept'); wait_for('read')"
    prefix = small_disk("size=64k", "head -c 65536 /dev/zero > $TMPDIR/filler")
    with WiredNode(tmp_path, write_script(tmp_path, code), prefix=prefix) as node:
        wait_until(lambda: "lost\n" in node.console, 60)
        (tmp_path / "told").touch()
        wait_until(lambda: "kept\n" in node.console, 60)
        log = Path(f"/proc/{node.process.pid}/root{node.logs}/rank0.out").read_text()
        (tmp_path / "read").touch()
        node.ends_with(0, 60)
    assert log == "\n[hyperpar: 5 bytes could not be written here]\nkept\n"


def limit_files(count):
    code = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)\n"
    return [sys.executable, "-c", code + "os.execv(sys.argv[2], sys.argv[2:])", count]


def test_a_limit_on_the_size_of_files(tmp_path):
    script = write_script(tmp_path, FLOOD + BUG_THEN_HANG)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with WiredNode(tmp_path, "--hang-timeout", 1, script, prefix=limit_files(4096), **streams) as node:
        check_nothing_is_hidden(node.process.communicate(timeout=60)[0].decode())
    events = [json.loads(line)["event"] for line in (node.logs / "events.jsonl").read_text().splitlines()]
    assert events[-1] == "job_ended"


def test_no_file_may_hold_anything(tmp_path):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    script = write_script(tmp_path, "ping(); assert attempt, 'the bug'")
    with WiredNode(tmp_path, script, prefix=limit_files(0), **streams) as node:
        console = node.process.communicate(timeout=60)[0].decode()
    assert "AssertionError: the bug" in console
    assert console.count("cannot make a file for pings") == 1
    assert "the job finished" in console


def test_a_supervisor_whose_descriptors_are_closed_to_others(tmp_path):
    code = "import ctypes, sys; from hyperpar.cli import main\nPR_SET_DUMPABLE = 4\n"
    code += "ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0); main(sys.argv[sys.argv.index('run'):])"
    script = write_script(tmp_path, "ping(); print(os.readlink('/proc/self/fd/1')); assert attempt, 'the bug'")
    with WiredNode(tmp_path, script, prefix=[sys.executable, "-c", code]) as node:
        assert "rank 0 raised AssertionError: the bug" in node.ends_with(0, 60).console
    # Root could open them all the same, so the test also looks at which pipe the worker got.
    assert node.console.count("/rank0.out\n") == 2


def both_halves(path):
    return Path(f"{path}.1").read_text() + path.read_text()


def test_each_log_keeps_its_newest_lines(tmp_path):
    code = "for line in range(200): print(attempt, line, 'o' * 50)\nsys.stderr.write('e' * 10**4)\nassert attempt == 12"
    with WiredNode(tmp_path, "--max-log-mib", 4 / 1024, "--max-restarts", 12, write_script(tmp_path, code)) as node:
        console = node.ends_with(0, 60).console
    assert console.count("o" * 50) == 13 * 200
    assert console.count("has reached --max-log-mib") == 1
    assert len(list(node.logs.iterdir())) == 6
    logs = {name: both_halves(node.logs / name) for name in ("rank0.out", "rank0.err", "events.jsonl")}
    assert all(1500 < len(text) <= 4096 for text in logs.values())
    assert "".join(f"12 {line} {'o' * 50}\n" for line in range(200)).endswith(logs["rank0.out"])
    events = [json.loads(line) for line in logs["events.jsonl"].splitlines()]
    assert len([event for event in events if event["event"] == "attempt_started"]) < 13
    assert events[-1]["event"] == "job_ended"


def test_a_log_goes_on_from_an_earlier_job_and_zero_means_no_limit(tmp_path):
    (tmp_path / "node").mkdir()
    (tmp_path / "node/rank0.out").write_text("earlier\n")
    with WiredNode(tmp_path, "--max-log-mib", 0, write_script(tmp_path, "print('later')")) as node:
        assert "earlier" not in node.ends_with(0, 60).console
    assert (node.logs / "rank0.out").read_text() == "earlier\nlater\n"
    assert (node.logs / "rank0.err").read_text() == ""


@pytest.mark.parametrize("size", ["-1", "nan"])
def test_a_bad_limit_is_refused(tmp_path, size):
    with WiredNode(tmp_path, "--max-log-mib", size, write_script(tmp_path, "")) as node:
        assert "expected 0 for no limit" in node.ends_with(2, 60).console


def test_many_workers_fit_a_low_limit_on_open_files(tmp_path):
    prefix = ["sh", "-c", 'ulimit -Sn 40; exec "$@"', "sh"]
    with WiredNode(tmp_path, "--nproc-per-node", 8, write_script(tmp_path, "print('ran')"), prefix=prefix) as node:
        assert node.ends_with(0, 60).console.count("ran\n") == 8
