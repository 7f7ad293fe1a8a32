"""The peak memory of converting 4 GB, half of it one tensor, through every format that can be written."""

import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measuring import peak_of_command

MAKE = """
import sys, numpy as np, hyperpar as hp
random = lambda rows: np.random.default_rng(rows).random((rows, 16384), np.float32)
hp.save(sys.argv[1], {"huge": random(32768), **{f"layer{number}": random(1000 + number) for number in range(32)}})
"""
ROUTE = ("hyperpar", "hf", "dcp", "orbax", "mindspore", "hyperpar")

with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-c", MAKE, Path(scratch, "0")], check=True)
    print("| conversion | seconds | peak MB |\n|---|---|---|")
    for number, (source, target) in enumerate(pairwise(ROUTE)):
        began, path = time.perf_counter(), Path(scratch, str(number))
        peak = peak_of_command("convert", path, Path(scratch, str(number + 1)), "--to", target)
        print(f"| {source} to {target} | {time.perf_counter() - began:.0f} | {peak / 1e6:.0f} |", flush=True)
        if number:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    peak_of_command("diff", Path(scratch, "0"), Path(scratch, str(len(ROUTE) - 1)))
    print("The last is identical to the first.")
