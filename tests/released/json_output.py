"""Runs each command that has `--json`, and describes the keys that it prints.

Run as a script, it prints the description as JSON. That is how `tests/fixtures/release_1/json_output.json` was made
from the release, so this file uses only what the release has.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main

INPUTS = Path(__file__).parents[1] / "fixtures" / "release_1" / "inputs"
JOB = "--hardware H100-80GB --global-batch 8 --seq-len 128"
COMMAND_LINES = (
    "doctor",
    "inspect {folder}/first",
    "inspect {folder}/first --boxes",
    "inspect {folder}/run",
    "verify {folder}/first",
    "verify {folder}/damaged",
    "diff {folder}/first {folder}/first",
    "diff {folder}/first {folder}/second",
    "convert {folder}/first {folder}/exported --to hf",
    "convert {folder}/first {folder}/unwritten --dry-run",
    "inspect {folder}/exported --boxes",
    "verify {folder}/exported",
    "describe {inputs}/config.json",
    "estimate {inputs}/config.json --devices 4 --pp 2 " + JOB,
    "estimate --runs {inputs}/runs.csv",
    "plan {inputs}/config.json --devices 2 --top 2 " + JOB,
    "plan {inputs}/config.json --devices 1 --set hidden_size=1048576 " + JOB,
)
# What is under these keys depends on the planner's knowledge or on what is installed. The NumPy backend stands for all.
FREE_FORM = ("defaulted", "broken_plugins", "torch", "jax", "mindspore")
TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def key_types(value, path=""):
    """The type at each path in a JSON value. A null has no type, and `[]` stands for every item of an array."""
    found = {path: TYPE_NAMES.get(type(value))}
    children = []
    if isinstance(value, list):
        children = [(f"{path}[]", item) for item in value]
    elif isinstance(value, dict) and path.rpartition("/")[2] not in FREE_FORM:
        children = [(f"{path}/{key}", item) for key, item in value.items()]
    for child_path, child in children:
        for key, type_name in key_types(child, child_path).items():
            found[key] = found.get(key) or type_name
    return found


def write_checkpoints(folder):
    weight = np.arange(6.0).reshape(2, 3)
    state = {"weight": weight, "head": weight, "epoch": 3, "cursor": hp.PerRank(7)}
    hp.save(folder / "first", state)
    hp.save(folder / "second", {"weight": weight + 1})
    with hp.Checkpointer(folder / "run") as checkpoints:
        checkpoints.save(5, state, wait=True)
    shutil.copytree(folder / "second", folder / "damaged")
    for file in (folder / "damaged").glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])


def describe_outputs():
    outputs = {}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoints(Path(folder))
        for line in COMMAND_LINES:
            words = [word.format(folder=folder, inputs=INPUTS) for word in line.split()]
            result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
            assert result.stdout, f"hyperpar {line} --json printed nothing but: {result.stderr}"
            outputs[line] = {"status": result.exit_code, "keys": key_types(json.loads(result.stdout))}
    return outputs


if __name__ == "__main__":
    json.dump(describe_outputs(), sys.stdout, indent=1)
    print()
