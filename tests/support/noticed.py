"""A training script with a real data loader, and the test that gives it notice. The script knows nothing of signals.

At step 3 the script waits until the notice has been sent. It then reads on, through the end of an epoch, before it
calls `maybe_save`. So the save succeeds only if the loader's workers are still there.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import hyperpar as hp

SCRIPT = __file__
NOTICED_STEP = 3
EPOCH = 12


class Numbers:
    def __len__(self):
        return EPOCH

    def __getitem__(self, index):
        return np.full(2, index, np.float32)


def torch_epochs(options):
    import torch

    torch.multiprocessing.set_sharing_strategy(options.sharing)
    loader = torch.utils.data.DataLoader(
        Numbers(),
        batch_size=None,
        num_workers=options.workers,
        multiprocessing_context=options.method,
        persistent_workers=options.persistent,
    )
    while True:
        yield loader


def jax_epochs(options):
    import multiprocessing

    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        while True:
            yield (pool.apply(Numbers().__getitem__, [index]) for index in range(EPOCH))


def mindspore_epochs(options):
    import mindspore.dataset

    parallel = {"num_parallel_workers": 2, "python_multiprocessing": options.method != "threads"}
    dataset = mindspore.dataset.GeneratorDataset(Numbers(), ["x"], shuffle=False, **parallel)
    dataset = dataset.map(lambda row: row + 0, **parallel)
    while True:
        yield (row for (row,) in dataset.create_tuple_iterator(num_epochs=1, output_numpy=True))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("platform")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="fork")
    parser.add_argument("--sharing", default="file_descriptor")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--persistent", action="store_true")
    parser.add_argument("--early", action="store_true", help="start the workers before making the Checkpointer")
    parser.add_argument("--no-init", action="store_true")
    options = parser.parse_args()

    if not options.no_init:
        hp.init(options.platform)
    epochs = {"torch": torch_epochs, "jax": jax_epochs, "mindspore": mindspore_epochs}[options.platform](options)
    batches = itertools.chain.from_iterable(epochs)
    if options.early:
        batches = itertools.chain([next(batches)], batches)

    state = {"total": np.zeros(2, np.float32)}
    with hp.Checkpointer(options.directory / "run") as checkpoints:
        checkpoints.resume(state)
        for step in range(1, NOTICED_STEP + 2):
            if step == NOTICED_STEP:
                wait_for_notice(options.directory)
            for batch in itertools.islice(batches, EPOCH if step == NOTICED_STEP else 1):
                state["total"] += np.asarray(batch)
            checkpoints.maybe_save(step, state)


def wait_for_notice(directory):
    (directory / f"ready.{os.getpid()}").touch()
    while not (directory / "sent").exists():
        time.sleep(0.01)


class Job:
    """Any command that runs ranks which call `wait_for_notice`."""

    def __init__(self, directory, *command, ranks=1):
        import psutil

        self.directory, self._ranks = directory, ranks
        with open(directory / "console", "wb") as console:
            self.process = psutil.Popen([sys.executable, *map(str, command)], stdout=console, stderr=console)
        self.family = [self.process]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._send(signal.SIGKILL, [*self._descendants(), *self.family])
        self.process.wait()

    @property
    def console(self):
        return (self.directory / "console").read_text(errors="replace")

    def give_notice(self, *numbers, to_all=True):
        from tests.support.jobs import is_alive, wait_until

        wait_until(lambda: len(list(self.directory.glob("ready.*"))) == self._ranks or not is_alive(self.process), 200)
        assert is_alive(self.process), self.console
        self.family += self._descendants()
        for number in numbers:
            self._send(number, self.family if to_all else [self.process])
            time.sleep(0.002)
        # This is time for a launcher to pass the signal on, and for a process to die of it.
        time.sleep(0.5)
        (self.directory / "sent").touch()
        return self

    def ends_with(self, status):
        """Also checks that nothing is left running."""
        import psutil

        from tests.support.jobs import is_alive, wait_until

        with suppress(psutil.TimeoutExpired):
            self.process.wait(120)
        assert self.process.returncode == status, self.console
        wait_until(lambda: not any(map(is_alive, self.family)), 30)
        return self

    def check_saved(self):
        saved = hp.read(self.directory / "run" / f"step_{NOTICED_STEP:09}")
        assert saved["total"].tolist() == [0 + 1 + sum(range(EPOCH))] * 2
        for sign in ("DataLoader worker", "Dataset worker", "died unexpectedly", "in time", "while stopping"):
            assert sign not in self.console, self.console

    def _descendants(self):
        import psutil

        with suppress(psutil.NoSuchProcess):
            return self.process.children(recursive=True)
        return []

    def _send(self, number, processes):
        import psutil

        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def supervised(directory, platform, *arguments, ranks=1):
    launcher = ["-m", "hyperpar", "run", "--log-dir", directory / "logs", "--platform", platform, "--nproc", ranks]
    return Job(directory, *launcher, SCRIPT, platform, directory, *arguments, ranks=ranks)


def run_script(directory, code):
    """Runs code as the main script of a new interpreter, in the directory, and returns the finished process."""
    prelude = "import multiprocessing, os, signal, subprocess, sys, time\nimport numpy as np\nimport hyperpar as hp\n"
    (directory / "script.py").write_text(prelude + textwrap.dedent(code))
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120, start_new_session=True)


if __name__ == "__main__":
    main()
