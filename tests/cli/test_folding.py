import itertools
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main, output
from hyperpar.cli.folding import fold
from tests.support.world import run_world


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def cells(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([f"h.{n}.{key}" for n in range(12) for key in "wb"], ["h.{0-11}.w", "h.{0-11}.b"]),
        ([f"layers_{n}/w" for n in (0, 1, 10, 11, 2, 7)], ["layers_{0-2,7,10-11}/w"]),
        ([f"h.{n}.e.{e}.w1" for n in range(4) for e in range(8)], ["h.{0-3}.e.{0-7}.w1"]),
        ([f"h.{n}" for n in range(1, 32, 2)], ["h.{1,3,...,31}"]),
        ([f"t{n:03}" for n in range(8, 12)], ["t{008-011}"]),
        (["fc1", "fc2", "fc3", "head"], ["fc1", "fc2", "fc3", "head"]),
        (["9" * 5000], ["9" * 5000]),
    ],
)
def test_labels(names, labels):
    assert [label for label, _ in fold(dict.fromkeys(names))] == labels


def expand(label):
    def numbers(text):
        items = text.split(",")
        if "..." in items:
            return range(int(items[0]), int(items[-1]) + 1, int(items[1]) - int(items[0]))
        return [n for item in items for n in range(int(item.split("-")[0]), int(item.split("-")[-1]) + 1)]

    parts = re.split(r"\{(.*?)\}", label)
    choices = [numbers(part) if position % 2 else [part] for position, part in enumerate(parts)]
    return ["".join(map(str, chosen)) for chosen in itertools.product(*choices)]


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8, 0.9, 0.97, 1])
def test_a_label_stands_for_exactly_its_names(share):
    pairs = np.argwhere(np.random.default_rng(0).random((40, 6)) < share)
    descriptions = {f"h.{layer}.e{expert}": layer % 2 for layer, expert in pairs}
    folds = fold(descriptions)
    assert sorted(name for _, names in folds for name in names) == sorted(descriptions)
    for label, names in folds:
        assert sorted(expand(label)) == sorted(names)
        assert len({descriptions[name] for name in names}) == 1


def test_inspect_folds_what_is_alike_and_can_list_everything(tmp_path):
    def save(rank):
        layers = [{"[b]w": np.ones(4 if n < 8 else 2, "float32"), "count": 5 if n else 6} for n in range(9)]
        hp.save(tmp_path, {"layers": layers})

    run_world(2, save)
    folded = cells(inspect(tmp_path))
    assert ["layers.{0-7}.[b]w", "[4]", "float32", "8 x 16 B", "1 box each from ranks 0-1"] in folded
    assert ["layers.8.[b]w", "[2]", "float32", "8 B"] in [row[:4] for row in folded]
    assert ["layers.0.count", "6"] in folded
    assert ["layers.{1-8}.count", "5"] in folded
    assert "--all" in folded[-1][0]

    names = list(json.loads(inspect(tmp_path, "--json"))["tensors"])
    assert len(names) == 9
    for option in ("--all", "--boxes"):
        assert [row[0] for row in cells(inspect(tmp_path, option)) if row[0].endswith("w")] == names


def test_columns_line_up_and_one_long_cell_does_not_widen_the_rest(capsys):
    output.print_table(["name", "size", ""], [["权重", 5, "a"], ["x" * 500, 10, "b"], ["w", 12345, ""]], right=["size"])
    assert capsys.readouterr().out.splitlines() == [
        "name   size",
        "权重      5  a",
        "x" * 500 + "     10  b",
        "w     12345",
    ]
