"""The peak memory of converting 4 GB: weights through every format that can be written, and a run into each tool."""

import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measuring import peak_of_command

MAKE_WEIGHTS = """
import sys, numpy as np, hyperpar as hp
random = lambda rows: np.random.default_rng(rows).random((rows, 16384), np.float32)
hp.save(sys.argv[1], {"huge": random(32768), **{f"layer{number}": random(1000 + number) for number in range(32)}})
"""
MAKE_RUN = """
import sys, torch, hyperpar as hp
model = torch.nn.ParameterList(torch.rand(rows, 16384) for rows in (16384, *[512] * 10))
optimizer = torch.optim.AdamW(model.parameters())
for parameter in model:
    parameter.grad = parameter.detach()
optimizer.step()
hp.save(sys.argv[1], {"model": model, "optimizer": optimizer})
"""
ROUTE = ("hyperpar", "hf", "dcp", "orbax", "mindspore", "hyperpar")
WITH_OPTIMIZER = ("dcp", "deepspeed", "orbax", "mindspore")


def measure(label: str, source: Path, destination: Path, to: str) -> None:
    began = time.perf_counter()
    peak = peak_of_command("convert", source, destination, "--to", to)
    print(f"| {label} | {time.perf_counter() - began:.0f} | {peak / 1e6:.0f} |", flush=True)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


print("| conversion | seconds | peak MB |\n|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    paths = [Path(scratch, f"copy-{letter}") for letter in "abcdef"]
    subprocess.run([sys.executable, "-c", MAKE_WEIGHTS, paths[0]], check=True)
    for (source, to), (path, next_path) in zip(pairwise(ROUTE), pairwise(paths), strict=True):
        measure(f"{source} to {to}", path, next_path, to)
        if path != paths[0]:
            remove(path)
    peak_of_command("diff", paths[0], paths[-1])  # fails unless they are identical

with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-c", MAKE_RUN, Path(scratch, "run")], check=True)
    for to in WITH_OPTIMIZER:
        measure(f"a run with AdamW to {to}", Path(scratch, "run"), Path(scratch, "export"), to)
        remove(Path(scratch, "export"))
