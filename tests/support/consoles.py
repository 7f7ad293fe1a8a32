"""Runs a supervisor whose console, limits and disks a test chooses."""

import os
import select
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.jobs import Node

PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
from hyperpar.restart import ping
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
here = Path(__file__).parent
def wait_for(name):
    while not (here / name).exists(): time.sleep(0.02)
"""


def write_script(directory, code):
    Path(directory, "script.py").write_text(PRELUDE + code)
    return Path(directory, "script.py")


class WiredNode(Node):
    """One `hyperpar run`, behind the command `prefix`. Its console is a file, apart from the streams that are given."""

    def __init__(self, directory, *arguments, name="node", prefix=(), **streams):
        self.logs, self._console = Path(directory, name), Path(directory, f"{name}.txt")
        options = ["--log-dir", self.logs, "--backoff", 0]
        command = [*prefix, sys.executable, "-m", "hyperpar", "run", *options, *arguments]
        with open(self._console, "wb") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console} | streams
            self.process = psutil.Popen(list(map(str, command)), **streams)


def fill(pipe):
    os.set_blocking(pipe, False)
    while select.select([], [pipe], [], 0)[1]:
        os.write(pipe, b"\n" * 4096)
    os.set_blocking(pipe, True)
