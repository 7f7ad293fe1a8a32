"""A console that is blocked, slow or gone never holds a supervisor up."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from tests.support.consoles import WiredNode, fill, write_script
from tests.support.jobs import TRAINER, Redis, check_weights, steps, wait_until

FLOOD = "for line in range(3000): print(line, 'o' * 99); print(line, 'e' * 99, file=sys.stderr)\n"


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as reading, open(writer, "wb", buffering=0) as writing:
        yield reading, writing


@pytest.fixture(params=["stdout", "stderr", "both", "non-blocking", "reader gone", "stopped terminal", "full disk"])
def bad_streams(request, pipe):
    reading, writing = pipe
    fill(writing.fileno())
    if request.param in ("stdout", "stderr"):
        yield {request.param: writing}
    elif request.param == "stopped terminal":
        controller, terminal = pty.openpty()
        termios.tcflow(terminal, termios.TCOOFF)
        yield {"stdout": terminal, "stderr": terminal}
        os.close(terminal)
        os.close(controller)
    elif request.param == "full disk":
        with open("/dev/full", "wb") as full:
            yield {"stdout": full, "stderr": full}
    else:
        os.set_blocking(writing.fileno(), request.param != "non-blocking")
        if request.param == "reader gone":
            reading.close()
        yield {"stdout": writing, "stderr": writing}


def read_all(reading, pause=0.0):
    data = bytearray()
    while True:
        assert select.select([reading], [], [], 60)[0], "timed out"
        part = reading.read(1 << 16)
        if not part:
            return data.decode()
        data += part
        time.sleep(pause)


def test_workers_restart_and_save_behind_a_bad_console(tmp_path, bad_streams):
    (tmp_path / "loud.py").write_text("import sys\nprint('o' * 10**5); print('e' * 10**5, file=sys.stderr)")
    code = FLOOD + "assert attempt\nimport runpy\n"
    code += "sys.argv[1:] = ['numpy', str(here), '1000000', '--pause', '0.05']\n"
    code += f"runpy.run_path({TRAINER!r}, run_name='__main__')"
    with WiredNode(tmp_path, "--preload", "loud", write_script(tmp_path, code), **bad_streams) as node:
        wait_until(lambda: len(steps(tmp_path)) > 2, 60)
        node.process.terminate()
        node.ends_with(143, 60)
    check_weights(tmp_path, len(steps(tmp_path)))
    assert (node.logs / "rank0.out").read_text().count("o" * 99) == 6000
    (skipped,) = node.events("console_skipped")
    assert skipped["bytes"] > 600_000
    if "stderr" not in bad_streams:
        assert "rank 0 raised AssertionError" in node.console
        assert "the console missed about" in node.console
    if "stdout" not in bad_streams:
        assert node.console.count("o" * 99 + "\n") == 6001


def test_nodes_finish_together_when_nobody_reads_one_of_them(tmp_path, pipe):
    script = write_script(tmp_path, FLOOD + "time.sleep(4)")
    with Redis(tmp_path) as redis:
        options = ["--nnodes", 2, "--rendezvous", redis.url, "--node-timeout", 2, script]
        with (
            WiredNode(tmp_path, *options, name="blocked", stdout=pipe[1], stderr=pipe[1]) as blocked,
            WiredNode(tmp_path, *options) as other,
        ):
            other.ends_with(0, 60)
            blocked.ends_with(0, 60)
    assert [event["restarts"] for node in (blocked, other) for event in node.events("job_ended")] == [0, 0]


def test_an_error_of_the_supervisors_own_does_not_wait_for_a_reader(tmp_path, pipe):
    fill(pipe[1].fileno())
    with WiredNode(tmp_path, "--preload", "no_such_module", write_script(tmp_path, ""), stderr=pipe[1]) as node:
        node.ends_with(2, 60)


def test_a_terminal_that_stops_background_writers(tmp_path):
    controller, terminal = pty.openpty()
    settings = termios.tcgetattr(terminal)
    settings[3] |= termios.TOSTOP
    termios.tcsetattr(terminal, termios.TCSANOW, settings)
    shell = "import fcntl, os, subprocess, sys, termios\nos.setsid(); fcntl.ioctl(1, termios.TIOCSCTTY, 0)\n"
    shell += "sys.exit(subprocess.call(sys.argv[1:], preexec_fn=os.setpgrp))"
    script = write_script(tmp_path, "print('trained')")
    with WiredNode(tmp_path, script, prefix=[sys.executable, "-c", shell], stdout=terminal) as node:
        node.ends_with(0, 60)
    assert select.select([controller], [], [], 60)[0]
    assert os.read(controller, 100) == b"trained\r\n"
    os.close(terminal)
    os.close(controller)


def test_streams_that_are_closed_from_the_start(tmp_path):
    prefix = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with WiredNode(tmp_path, write_script(tmp_path, "print('once')"), prefix=prefix) as node:
        assert (node.ends_with(0, 60).logs / "rank0.out").read_text() == "once\n"


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_slow_reader_gets_every_line_in_order(tmp_path, pipe, is_blocking):
    reading, writing = pipe
    os.set_blocking(writing.fileno(), is_blocking)
    script = write_script(tmp_path, "for line in range(10_000): print(rank, line, 'x' * 50)")
    with WiredNode(tmp_path, "--nproc-per-node", 2, script, stdout=writing, stderr=subprocess.STDOUT) as node:
        writing.close()
        *lines, last = read_all(reading, pause=0.05).splitlines()
        assert not node.ends_with(0, 60).events("console_skipped")
    assert len(lines) == 20_000
    for rank in "01":
        assert [line for line in lines if line[0] == rank] == [f"{rank} {line} {'x' * 50}" for line in range(10_000)]
    assert "the job finished" in last


def test_a_reader_far_behind_gets_the_newest_output_and_every_message(tmp_path, pipe):
    reading, writing = pipe
    code = "for line in range(80_000 if attempt else 100): print(line, 'x' * 999)\n"
    code += "assert attempt, 'the bug'\n(here / 'printed').touch()"
    with WiredNode(tmp_path, "--max-log-mib", 1, write_script(tmp_path, code), stdout=writing, stderr=writing) as node:
        writing.close()
        wait_until((tmp_path / "printed").exists, 60)
        console = read_all(reading)
        (skipped,) = node.ends_with(0, 60).events("console_skipped")
    shown = [line for line in console.splitlines(keepends=True) if line.endswith("xxx\n")]
    printed = sum(len(f"{line} ") + 1000 for line in [*range(100), *range(80_000)])
    assert sum(map(len, shown)) + skipped["bytes"] == printed
    assert [int(line.split()[0]) for line in shown[-50_000:]] == list(range(30_000, 80_000))
    assert "rank 0 raised AssertionError: the bug" in console
    assert console.count("is not reaching the console") == 1


def test_a_worker_that_waited_for_a_stopped_supervisor_has_not_hung(tmp_path):
    code = "ping(); ping(); (here / 'ready').touch()\nwhile not (here / 'stopped').exists(): ping(); time.sleep(0.02)\n"
    code += FLOOD + "ping()"
    with WiredNode(tmp_path, "--hang-timeout", 2, write_script(tmp_path, code)) as node:
        wait_until((tmp_path / "ready").exists, 60)
        node.process.send_signal(signal.SIGSTOP)
        (tmp_path / "stopped").touch()
        time.sleep(3)
        node.process.send_signal(signal.SIGCONT)
        assert not node.ends_with(0, 60).events("attempt_failed")
