"""Changes a manifest at random and gives it a valid checksum, so that the changes reach the code behind that check."""

import copy
import json
import os
import random
import shutil
from contextlib import suppress

import pytest

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.formats.native.manifest import MANIFEST_NAME
from tests.fixtures import version_1
from tests.support.shards import edit_manifest
from tests.support.world import run_world

ROUNDS = int(os.environ.get("HYPERPAR_FUZZ_ROUNDS", "600"))
ODDITIES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    16,
    2**31,
    2**62,
    2**64,
    1.5,
    "",
    ".",
    "..",
    "uint8",
    "bool",
    "x" * 300,
    "\ud800",
]
ODDITIES += [
    [],
    {},
    [[]],
    [0, 0],
    {"int": "z"},
    {"dict": [[[], 1]]},
    {"array": ["float32", [2**40], ""]},
    {"set": [[]]},
]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


def mutate(rng, body):
    for _ in range(rng.randint(1, 3)):
        spots = list(places(body))
        (node, key), (other, other_key), choice = rng.choice(spots), rng.choice(spots), rng.randrange(6)
        if choice == 0:
            del node[key]
        elif choice == 1:
            node[key] = copy.deepcopy(other[other_key])
        elif choice == 2 and isinstance(node, dict):
            node[rng.choice([str(other_key), f"{key}.0", key.rpartition(".")[0], ""])] = node.pop(key)
        elif choice in (3, 4) and type(node[key]) is int:
            node[key] += rng.choice([-1, 1, 8])
        else:
            node[key] = copy.deepcopy(rng.choice(ODDITIES))


def write_version_1(path):
    shutil.copytree(version_1.RUN / "step_000000012", path)


def write_version_2(path):
    """The same state, with the optional fields that a save of it leaves out."""
    size = version_1.WORLD_SIZE
    run_world(size, lambda rank: hp.save(path, version_1.state(rank, size)))

    def add_optional_fields(body):
        body.update(native_names={"rows": "net.rows"}, optimizer_conventions=["torch"], requires=[], step=12)
        body["files"][0]["unused_bytes"] = 0

    edit_manifest(path, add_optional_fields)


@pytest.mark.parametrize("write", [write_version_1, write_version_2])
def test_a_changed_manifest_is_read_or_gives_one_of_our_errors(tmp_path, write):
    path = tmp_path / "c"
    write(path)
    original, rng, opened = (path / MANIFEST_NAME).read_text(), random.Random(0), 0
    for _ in range(ROUNDS):
        (path / MANIFEST_NAME).write_text(original)
        edit_manifest(path, lambda body: mutate(rng, body))
        try:
            with suppress(hp.HyperparError):
                list(open_checkpoint(path).find_damage())
                opened += 1
                dict(hp.read(path))
            with suppress(hp.HyperparError):
                hp.load(path, version_1.state(0, 1, fresh=True), strict=False, on_report=lambda report: None)
        except Exception as error:
            raise AssertionError(json.loads((path / MANIFEST_NAME).read_text())) from error
    assert ROUNDS // 20 < opened < ROUNDS
